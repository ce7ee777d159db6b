CREATE TABLE agentkit_threads (
    thread_id TEXT PRIMARY KEY, agent TEXT NOT NULL, tenant TEXT, owner TEXT,
    worker BIGINT, token BIGINT, previous_worker BIGINT, locks BIGINT NOT NULL DEFAULT 0,
    due_at TEXT, tries INTEGER NOT NULL DEFAULT 0, intent TEXT, intent_target TEXT,
    updated_at TEXT NOT NULL, is_waiting BOOLEAN NOT NULL DEFAULT FALSE, old_format INTEGER);
CREATE INDEX agentkit_threads_due ON agentkit_threads (agent, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX agentkit_threads_held ON agentkit_threads (worker) WHERE worker IS NOT NULL;
CREATE INDEX agentkit_threads_newest ON agentkit_threads (agent, updated_at);
CREATE INDEX agentkit_threads_owner ON agentkit_threads (agent, owner, updated_at);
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
CREATE TABLE agentkit_summaries (thread_id TEXT, id TEXT, encoding TEXT, value BYTEA)
