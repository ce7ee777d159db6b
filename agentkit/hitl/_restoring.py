"""A ledger that was lost, or restored from a backup, knows less than the thread's checkpoints."""

from agentkit import _marks as marks
from agentkit._ledger import sql
from agentkit._ledger.record import CallRecord, Question, delivery_id
from agentkit._messages import latest_calls, signed_status
from agentkit.hitl._view import ThreadView


def learn_from_the_thread(record: CallRecord, view: ThreadView, *, is_behind: bool) -> None:
    """Note a result that the thread shows. If it has lost the call, the outcome is unknown."""
    messages, result, is_found = view.top.messages, None, False
    for n, reply in enumerate(messages):
        is_delivery = reply.response_metadata.get(marks.DELIVERY) == record.key
        if is_delivery or (reply.id and reply.id == record.reply_id):
            ends = (i for i, each in enumerate(messages) if i > n and each.type == "ai")
            calls = latest_calls(messages[n : next(ends, None)])
            its = (r for call, r in calls if is_delivery or call["id"] == record.tool_call_id)
            result, is_found = next(its, None), True
    question = next(each for each in reversed(record.questions) if each.asker)
    if result and marks.APPROVED in result.response_metadata:
        record.attempt = {"status": "finished", "args": question.args, "result": result}
    elif (is_behind and not is_found) or (result and signed_status(result) == "unknown"):
        record.attempt = {"status": "unknown", "args": question.args}
    if record.attempt:
        if question.is_open:
            question.close("approved")
        record.finish()


def tell_of_lost_reviews(view: ThreadView) -> None:
    """The thread says that they are with staff, but no inbox lists them. It may block."""
    store, waiting = view.store, {}
    for message in view.top.messages:
        if key := message.response_metadata.get(marks.SENT_FOR_REVIEW):
            waiting[key] = message
        waiting.pop(message.response_metadata.get(marks.DELIVERY), None)
    store.read(sql.READ_KEYS, list(waiting))
    for key in waiting.keys() - store.records.keys():
        name, question_id = str(waiting[key].name), key.replace("-", "")
        asked = {"name": name, "args": {}}
        lost = Question(id=question_id, kind="review", asked=asked, delivery_id=delivery_id(key))
        lost.close("lost")
        store.change(store.new_record(key, name=name, questions=[lost]), lambda record: None)
