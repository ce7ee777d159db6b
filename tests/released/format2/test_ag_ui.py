"""A page that talked to the release goes on with the version under test."""

from tests.released.copies import as_released

SAID = [{"id": f"m{n}", "role": "user", "content": text} for n, text in enumerate("一二三")]


def test_a_summarized_message_is_still_shown_and_is_not_run_again(release):
    thread = release.open("page_chatted.summarizes")
    page = thread.notes["page"]
    assert "m0" not in [message.id for message in thread.state()["messages"]]
    assert [each["content"] for each in page if each["role"] == "user"] == ["一", "二", "三"]
    *_, snapshot, end = thread.post(SAID[0])
    assert (end["type"], thread.model.prompts) == ("RUN_FINISHED", [])
    assert as_released(snapshot["messages"], page) == page
    *_, snapshot, _ = thread.post(*page, {"id": "m3", "role": "user", "content": "四"})
    assert as_released(snapshot["messages"][:-2], page) == page
    assert len(thread.model.prompts) == 1


def test_the_kept_transcript_needs_no_old_checkpoints(release):
    """Or a version that lost it would pass, by finding the messages again."""
    thread = release.open("page_chatted.summarizes")
    saver = thread.agent.checkpointer

    async def none(*_, **__):
        for checkpoint in ():
            yield checkpoint

    saver.list, saver.alist = lambda *_, **__: iter(()), none
    page = thread.notes["page"]
    assert as_released(thread.post(*page)[-2]["messages"], page) == page


def test_a_message_that_only_its_receipt_recalls_is_not_run_again(release):
    thread = release.open("page_chatted.forgets")
    assert "m0" not in [each["id"] for each in thread.notes["page"]]
    assert thread.post(SAID[0])[-1]["type"] == "RUN_FINISHED"
    thread.assert_unchanged()


def test_an_open_tab_cannot_replay_a_deleted_thread(release):
    thread = release.open("page_deleted.summarizes")
    thread.post(*SAID)
    assert (thread.model.prompts, thread.state()["messages"]) == ([], [])
    thread.post(*SAID, {"id": "m3", "role": "user", "content": "四"})
    assert [message.text for message in thread.state()["messages"]] == ["四", "好。"]


def test_an_open_page_answers_with_the_id_that_it_was_sent(release):
    thread = release.open("page_asked.user")
    page, outcome = thread.notes["page"], thread.notes["outcome"]
    assert as_released(thread.post(*page)[-1]["outcome"], outcome) == outcome
    (interrupt,) = outcome["interrupts"]
    approved = {"interruptId": interrupt["id"], "status": "resolved", "payload": {"approved": True}}
    for _ in range(2):
        assert thread.post(*page, resume=[approved])[-1]["outcome"]["type"] == "success"
    thread.assert_over()
    assert (thread.paid, thread.audit()["by"]) == ([5], "li")


def test_an_open_page_hears_of_the_outcome_of_its_review(release):
    thread = release.open("page_asked.detached")
    thread.inbox.decide(thread.inbox.pending()[0].approve(by="wang"))
    now, then = thread.with_staff(), thread.notes["shown"]["with_staff"]
    assert (len(then["reviews"]), now["reviews"]) == (1, [])
    assert now["version"] != then["version"]
    shown = thread.post(*thread.notes["page"])[-2]["messages"]
    assert (thread.paid, [each.get("content") for each in shown[-2:]]) == ([5], ["已付5", "好。"])
