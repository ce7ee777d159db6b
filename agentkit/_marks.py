"""The keys that the pack puts in a message's `response_metadata`. Checkpoints hold them."""

# On a message that the pack wrote: why it did.
OUTCOME = "agentkit"
# On an approved tool's own result.
APPROVED = "agentkit_approved"
# On an edited call's result: the arguments that it ran with.
EDITED = "agentkit_edited_args"
# On the result that says a call is with staff: its record's key.
SENT_FOR_REVIEW = "agentkit_sent_for_review"
# On the call that brings a review's ending: its record's key. It is also the source of its note.
DELIVERY = "agentkit_review"
# On an error that the pack wrote, such as a browser tool's.
OWN_WORDS = "agentkit_written"
# On a message that a tool added in the user's role.
FROM_A_TOOL = "agentkit_from_a_tool"
# On a handoff's result, while the calls beside it finish: its command.
HANDOFF = "agentkit_handoff"


# A state key that lasts one step: a call has a result that the model must hear before the run ends.
REPLY_OWED = "agentkit_reply_owed"
