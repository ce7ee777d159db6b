"""Attachments, the page's context, and regenerating or editing."""

import base64

import pytest

from agentkit import AgentConfigError
from agentkit.middlewares import PIIRedactionMiddleware
from tests.server.site import PAY, Site, serve
from tests.server.support import body, resolved, user
from tests.support import build

PNG = base64.b64encode(b"\x89PNG").decode()


def image(value=PNG, kind="data", mime="image/png"):
    return {"type": "image", "source": {"type": kind, "value": value, "mimeType": mime}}


def look(*parts):
    return user([{"type": "text", "text": "看"}, *parts])


@pytest.mark.parametrize(
    "part", [image(), image(mime="IMAGE/PNG; q=1"), image(f"data:image/png;base64,{PNG}", "url")]
)
def test_an_accepted_attachment_reaches_the_model(part):
    site = Site(["好。"], accept_media=["image/*"])
    assert len(site.post(body(look(part))).messages) == 2
    assert site.model.prompts[0][0].content == [
        {"type": "text", "text": "看"},
        {"type": "image", "base64": PNG, "mime_type": "image/png"},
    ]


REFUSED = {
    "type": ([image(mime="application/pdf")], "only image/*"),
    "link": ([image("http://127.0.0.1:9/a.png", "url")], "not opened"),
    "file path": ([image("/etc/hosts")], "not base64"),
    "size": ([image("AAAA" * 16_666_667)], "50 MB"),
    "count": ([image()] * 11, "10 attachments"),
}


@pytest.mark.parametrize(("parts", "why"), REFUSED.values(), ids=REFUSED)
def test_a_refused_attachment_is_reported_in_the_transcript(parts, why):
    site = Site(["好。"], accept_media=["image/*"])
    site.post(body(look(*parts)))
    _, notice, reply = site.post(body()).messages
    assert (why in notice["content"], reply["content"]) == (True, "好。")
    assert len(site.model.prompts[0][0].content_blocks) == (11 if len(parts) > 1 else 1)


def test_phone_photos_fit_though_each_request_repeats_them():
    site, history = Site(["好。"] * 4, accept_media=["image/*"]), []
    photo = image("AAAA" * 3_000_000, mime="image/jpeg")
    for message in (look(photo), look(photo, photo), user("还在吗")):
        history.append(message)
        assert site.post(body(*history)).text == "好。"
    said = [m for m in site.model.prompts[-1] if m.type == "human"]
    assert [len(message.content_blocks) for message in said] == [2, 3, 1]


def test_only_attachments_get_the_larger_limit():
    client, headers = Site([], accept_media=["image/*"]).client, {"x-user": "li"}
    wordy = client.post("/agent", json=body(user("x" * 2**23)), headers=headers)
    huge = client.post("/agent", json={}, headers=headers | {"content-length": str(2**28 + 1)})
    assert (wordy.status_code, "besides attachments" in wordy.text) == (413, True)
    assert (huge.status_code, "268,435,456" in huge.text) == (413, True)


def test_the_pages_context_is_redacted_bounded_and_for_one_run_only():
    site = Site(["好。", "好。"], PIIRedactionMiddleware(), accept_context=True)
    context = [{"description": "顾客", "value": "13800138000 " + "长" * 50_000}]
    site.post(body(user("一"), context=context))
    site.post(body(user("二")))
    (shown, asked), later = site.model.prompts
    assert (shown.type, "顾客: [MOBILE_" in shown.text, asked.text) == ("human", True, "一")
    assert len(shown.text) < 21_000
    assert "顾客" not in repr([later, site.state])


@pytest.mark.parametrize("option", [{"accept_context": True}, {"accept_media": "image/*"}])
def test_an_option_that_cannot_work_is_refused(option):
    with pytest.raises(AgentConfigError, match=next(iter(option))):
        serve(build([]), **option)


def two_turns(allow_rewind=True):
    site = Site([lambda prompt: f"答{len(site.model.prompts)}"] * 3, allow_rewind=allow_rewind)
    first = site.post(body(user("一")))
    request = body(*first.messages, user("二"))
    return site, request, site.post(request).messages


def texts(events):
    return [message["content"] for message in events.messages]


def test_regenerate_and_edit():
    site, _, history = two_turns()
    again = body(*history[:3])
    assert texts(site.post(again)) == texts(site.post(again)) == ["一", "答1", "二", "答3"]
    assert texts(site.post(body({**history[0], "content": "改"}))) == ["改", "答4"]
    assert texts(site.post(body(*history))) == ["改", "答4"]


def test_a_repeat_a_stale_tab_or_missing_history_never_rewinds():
    site, request, history = two_turns()
    edited = {**history[2], "content": "改"}
    for each in (request, body(history[0]), body(history[2]), body(edited), body(), body(*history)):
        assert site.post(each).messages == history
    site, _, history = two_turns(allow_rewind=False)
    assert site.post(body(*history[:3])).messages == history


def test_regenerating_past_a_payment_is_refused():
    site, asking = Site([PAY, "好。"], allow_rewind=True), user("付款")
    (asked,) = site.post(body(asking)).outcome["interrupts"]
    done = site.post(body(asking, resume=[resolved(asked, approved=True)]))
    events = site.post(body(asking))
    assert (events[-1]["code"], events.messages, site.paid) == (
        "rewind_refused",
        done.messages,
        [5],
    )
