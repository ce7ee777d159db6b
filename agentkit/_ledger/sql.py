"""The ledger's tables and statements, the same on SQLite and PostgreSQL.

`is_gone(worker)` is each database's own test of whether a process has died.
"""

VERSION = 4

# Both a new ledger and one of version 3 are given these.
SINCE_VERSION_3 = """
CREATE TABLE agentkit_notes (
    thread_id TEXT, topic TEXT, id TEXT, encoding TEXT NOT NULL, value BYTEA NOT NULL,
    PRIMARY KEY (thread_id, topic, id));
CREATE INDEX agentkit_threads_newest ON agentkit_threads (agent, updated_at, thread_id);
CREATE INDEX agentkit_threads_tenant ON agentkit_threads (agent, tenant, updated_at, thread_id)
    WHERE tenant IS NOT NULL;
CREATE INDEX agentkit_threads_owner
    ON agentkit_threads (agent, coalesce(tenant, ''), owner, updated_at, thread_id);
CREATE INDEX agentkit_calls_tenant ON agentkit_calls
    (agent, coalesce(tenant, ''), open_kind, asked_at, open_revision) WHERE open_kind IS NOT NULL;
CREATE INDEX agentkit_history_tenant
    ON agentkit_history (agent, coalesce(tenant, ''), reviewer, closed_at, revision);
CREATE INDEX agentkit_history_tenant_name
    ON agentkit_history (agent, coalesce(tenant, ''), reviewer, name, closed_at, revision);
CREATE INDEX agentkit_calls_deleted ON agentkit_calls (agent) WHERE place = 'deleted'"""
TABLES = f"""
CREATE TABLE agentkit_threads (
    thread_id TEXT PRIMARY KEY, agent TEXT NOT NULL, tenant TEXT, owner TEXT,
    worker BIGINT, token BIGINT, previous_worker BIGINT, locks BIGINT NOT NULL DEFAULT 0,
    due_at TEXT, tries INTEGER NOT NULL DEFAULT 0, intent TEXT, intent_target TEXT,
    updated_at TEXT NOT NULL, is_waiting BOOLEAN NOT NULL DEFAULT FALSE, old_format INTEGER,
    has_context BOOLEAN NOT NULL DEFAULT FALSE, language TEXT);
CREATE INDEX agentkit_threads_due ON agentkit_threads (agent, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX agentkit_threads_held ON agentkit_threads (worker) WHERE worker IS NOT NULL;
CREATE TABLE agentkit_calls (
    thread_id TEXT, key TEXT, place TEXT, version INTEGER NOT NULL, agent TEXT NOT NULL,
    tenant TEXT, name TEXT NOT NULL, is_live BOOLEAN NOT NULL, is_remembered BOOLEAN NOT NULL,
    open_kind TEXT, open_id TEXT, open_revision TEXT, asked_at TEXT, due_at TEXT, notify_at TEXT,
    encoding TEXT NOT NULL, value BYTEA NOT NULL, PRIMARY KEY (thread_id, key));
CREATE INDEX agentkit_calls_place ON agentkit_calls (thread_id, place);
CREATE INDEX agentkit_calls_live ON agentkit_calls (thread_id) WHERE is_live;
CREATE INDEX agentkit_calls_remembered ON agentkit_calls (thread_id) WHERE is_remembered;
CREATE INDEX agentkit_calls_open ON agentkit_calls (agent, open_kind, asked_at, open_revision);
CREATE INDEX agentkit_calls_id ON agentkit_calls (open_id);
CREATE INDEX agentkit_calls_revision ON agentkit_calls (open_revision);
CREATE INDEX agentkit_calls_due ON agentkit_calls (agent, due_at);
CREATE INDEX agentkit_calls_notify ON agentkit_calls (agent, notify_at);
CREATE TABLE agentkit_history (
    thread_id TEXT, question_id TEXT, closed_at TEXT, reviewer TEXT, key TEXT NOT NULL,
    revision TEXT NOT NULL, agent TEXT NOT NULL, tenant TEXT, kind TEXT NOT NULL,
    name TEXT NOT NULL, decision TEXT, decided_at TEXT,
    PRIMARY KEY (thread_id, question_id, closed_at, reviewer));
CREATE INDEX agentkit_history_id ON agentkit_history (question_id);
CREATE INDEX agentkit_history_revision ON agentkit_history (revision);
CREATE INDEX agentkit_history_by ON agentkit_history (agent, reviewer, closed_at, revision);
CREATE INDEX agentkit_history_name ON agentkit_history (agent, reviewer, name, closed_at, revision);
CREATE TABLE agentkit_receipts (
    thread_hash TEXT, message_hash TEXT, checkpoint_id TEXT,
    PRIMARY KEY (thread_hash, message_hash));
{SINCE_VERSION_3}"""

# A thread's row. While sweeps owe it a run, it keeps the name of the agent that was running.
LOCK = """
    INSERT INTO agentkit_threads AS t
        (thread_id, agent, tenant, owner, language, has_context, worker, token, locks, updated_at)
    VALUES (:thread_id, :agent, :tenant, :user, :language, :has_context, :worker, :token, 1, :now)
    ON CONFLICT (thread_id) DO UPDATE SET
        previous_worker = t.worker, worker = excluded.worker, token = excluded.token,
        locks = t.locks + 1, owner = coalesce(t.owner, excluded.owner),
        language = coalesce(excluded.language, t.language),
        has_context = t.has_context OR excluded.has_context,
        agent = CASE WHEN t.due_at IS NULL AND t.worker IS NULL THEN excluded.agent ELSE t.agent END
    WHERE (:force OR t.worker IS NULL OR is_gone(t.worker)) AND t.old_format IS NULL
        AND coalesce(t.owner = excluded.owner, TRUE)
        AND coalesce(t.tenant = excluded.tenant, CASE WHEN excluded.tenant IS NULL
            THEN t.tenant IS NULL OR excluded.owner IS NULL
            ELSE t.owner IS NULL OR excluded.owner IS NOT NULL END)"""
# A deleted thread's last notice is none of a new thread's business.
_ROWS = {
    "agentkit_calls": "thread_id = :thread_id AND coalesce(place, '') <> 'deleted'",
    "agentkit_history": "thread_id = :thread_id",
}
GIVE_TO_TENANT = [
    f"UPDATE {table} SET tenant = :tenant WHERE {rows}"
    for table, rows in (_ROWS | {"agentkit_threads": "thread_id = :thread_id"}).items()
]
_MINE = "thread_id = :thread_id AND token = :token AND NOT is_gone(worker)"
_STATE = """
    locks = :locks, due_at = :due_at, tries = :tries, intent = :intent,
    intent_target = :intent_target, updated_at = :updated_at, is_waiting = :is_waiting"""
SAVE_THREAD = f"UPDATE agentkit_threads SET {_STATE} WHERE {_MINE}"
UNLOCK = f"UPDATE agentkit_threads SET worker = NULL, token = NULL, {_STATE} WHERE {_MINE}"
DELETE_THREAD = f"DELETE FROM agentkit_threads WHERE {_MINE}"
HELD_TOKENS = "SELECT token FROM agentkit_threads WHERE worker = :worker AND NOT is_gone(:worker)"
ADD_THREAD = """
    INSERT INTO agentkit_threads (thread_id, agent, updated_at) VALUES (:thread_id, :agent, :now)
    ON CONFLICT DO NOTHING"""

_THREADS = """
    SELECT t.*, is_waiting OR EXISTS (SELECT 1 FROM agentkit_calls c
        WHERE c.thread_id = t.thread_id AND is_live AND coalesce(open_kind, c.due_at) IS NOT NULL
    ) AS waiting
    FROM agentkit_threads t WHERE agent = :agent AND {} AND (updated_at, thread_id) < (:time, :id)
    ORDER BY updated_at DESC, thread_id DESC LIMIT :limit"""
THREADS = _THREADS.format("TRUE")
THREADS_OF_TENANT = _THREADS.format("tenant = :tenant")
THREADS_OF_USER = _THREADS.format("coalesce(tenant, '') = :tenant AND owner = :user")

# A thread's row with some of its calls, in one round trip.
_READ = """
    SELECT t.*, coalesce(is_gone(t.worker), TRUE) AS is_free, c.version, c.encoding, c.value
    FROM agentkit_threads t LEFT JOIN agentkit_calls c ON c.thread_id = :thread_id AND ({})
    WHERE t.thread_id = :thread_id"""
READ_LIVE = _READ.format("c.is_live")
READ_KEYS = _READ.format("c.key IN :keys OR c.place IN :keys OR c.place IS NULL")
READ_REMEMBERED = _READ.format("c.is_remembered")
READ_TO_NOTIFY = _READ.format("c.notify_at IS NOT NULL AND coalesce(c.place, '') <> 'deleted'")
READ_ALL = _READ.format("TRUE")

# A caller that has taken the lock writes only while it holds it. Others go by the version alone.
_FENCE = f"(:token = 0 OR EXISTS (SELECT 1 FROM agentkit_threads WHERE {_MINE}))"
_CALL = """
    place, version, agent, name, is_live, is_remembered, open_kind, open_id, open_revision,
    asked_at, due_at, notify_at, encoding, value"""
_VALUES = ", ".join(f":{column.strip()}" for column in _CALL.split(","))
_TENANT = "(SELECT tenant FROM agentkit_threads WHERE thread_id = :thread_id)"
ADD_CALL = f"""
    INSERT INTO agentkit_calls (thread_id, key, tenant, {_CALL})
    SELECT :thread_id, :key, {_TENANT}, {_VALUES} WHERE {_FENCE} ON CONFLICT DO NOTHING"""
CHANGE_CALL = f"""
    UPDATE agentkit_calls SET ({_CALL}) = ({_VALUES})
    WHERE thread_id = :thread_id AND key = :key AND version = :version - 1 AND {_FENCE}"""
ERASE = [
    f"DELETE FROM {table} WHERE {rows} AND {_FENCE}"
    for table, rows in (_ROWS | {"agentkit_notes": "thread_id = :thread_id"}).items()
]

DROP_DELETED = """
    DELETE FROM agentkit_calls
    WHERE agent = :agent AND place = 'deleted' AND (notify_at IS NULL OR :is_silent)"""

# An index of closed questions: a row for each reviewer, and one with '' for all. It is written
# just before the call's row, and an entry counts only if that row agrees.
ADD_HISTORY = """
    INSERT INTO agentkit_history (thread_id, question_id, closed_at, reviewer, key, revision,
        agent, tenant, kind, name, decision, decided_at)
    SELECT :thread_id, :question_id, :closed_at, :reviewer, :key, :revision,
        :agent, tenant, :kind, :name, :decision, :decided_at
    FROM agentkit_threads WHERE thread_id = :thread_id
    ON CONFLICT DO NOTHING"""

ADD_RECEIPT = f"""
    INSERT INTO agentkit_receipts SELECT :thread_hash, :message_hash, :checkpoint_id WHERE {_FENCE}
    ON CONFLICT (thread_hash, message_hash) DO UPDATE SET checkpoint_id = excluded.checkpoint_id"""
READ_RECEIPTS = """
    SELECT message_hash FROM agentkit_receipts WHERE thread_hash = :thread_hash
    AND message_hash IN :keys AND (checkpoint_id IS NULL OR checkpoint_id <> :checkpoint_id)"""
SEAL_RECEIPTS = "UPDATE agentkit_receipts SET checkpoint_id = NULL WHERE thread_hash = :thread_hash"

KEEP_NOTE = f"""
    INSERT INTO agentkit_notes SELECT :thread_id, :topic, :id, :encoding, :value WHERE {_FENCE}
    ON CONFLICT (thread_id, topic, id)
    DO UPDATE SET encoding = excluded.encoding, value = excluded.value"""
READ_NOTES = "SELECT * FROM agentkit_notes WHERE thread_id = :thread_id AND topic = :topic"

# One agent's calls, across threads.
_CALLS = "SELECT c.thread_id, c.tenant, c.version, c.encoding, c.value"
_CLOSED = "agentkit_history h JOIN agentkit_calls c ON c.thread_id = h.thread_id AND c.key = h.key"
FIND = f"""
    {_CALLS} FROM agentkit_calls c WHERE c.open_id = :id OR c.open_revision = :id
    UNION ALL {_CALLS} FROM {_CLOSED} WHERE h.question_id = :id OR h.revision = :id"""
# A filter that is not used gives way to TRUE, so that each form has its index.
PAGE_OF_OPEN = f"""
    {_CALLS}, open_id AS id, asked_at AS time, open_revision AS revision FROM agentkit_calls c
    WHERE agent = :agent AND open_kind = :kind AND (asked_at, open_revision) > (:time, :revision)
        AND {{tenant}} ORDER BY asked_at, open_revision LIMIT :limit"""
PAGE_OF_CLOSED = f"""
    {_CALLS}, h.question_id AS id, h.closed_at AS time, h.revision FROM {_CLOSED}
    WHERE h.agent = :agent AND h.reviewer = :by AND {{tenant}} AND {{name}}
        AND h.closed_at >= :since AND (h.closed_at, h.revision) < (:time, :revision)
    ORDER BY h.closed_at DESC, h.revision DESC LIMIT :limit"""
OPEN_FILTERS = {"tenant": "coalesce(tenant, '') = :tenant"}
CLOSED_FILTERS = {"tenant": "coalesce(h.tenant, '') = :tenant", "name": "h.name = :name"}
COUNT_ENDED = f"""
    SELECT count(*) + count(*) FILTER (WHERE h.kind = 'unknown') FROM {_CLOSED}
    WHERE h.thread_id = :thread_id AND h.reviewer = '' AND NOT c.is_live"""
OVERDUE = f"""
    {_CALLS} FROM agentkit_calls c
    WHERE agent = :agent AND due_at <= :now AND open_id IS NOT NULL"""
TO_NOTIFY = f"""
    {_CALLS}, notify_at, key FROM agentkit_calls c WHERE agent = :agent AND notify_at <= :now
    AND (notify_at, thread_id, key) > (:notify_at, :thread_id, :key)
    ORDER BY notify_at, thread_id, key LIMIT :limit"""
# A thread that keeps failing waits for its next try, whatever its calls are owed.
DUE_THREADS = """
    SELECT thread_id FROM agentkit_threads WHERE agent = :agent AND due_at <= :now
    UNION SELECT thread_id FROM agentkit_threads
    WHERE worker IS NOT NULL AND agent || '' = :agent AND tries = 0 AND is_gone(worker)
    UNION SELECT thread_id FROM agentkit_calls c WHERE agent = :agent AND due_at <= :now
    AND (SELECT tries FROM agentkit_threads t WHERE t.thread_id = c.thread_id) = 0"""
