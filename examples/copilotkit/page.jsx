import {
  CopilotChat,
  CopilotChatConfigurationProvider,
  CopilotKitProvider,
  useAgent,
  useAgentContext,
  useCopilotKit,
  useDefaultRenderTool,
  useFrontendTool,
  useInterrupt,
} from "@copilotkit/react-core/v2";
import "@copilotkit/react-core/v2/styles.css";
import { useState } from "react";
import { createRoot } from "react-dom/client";
import { z } from "zod";
import { useStoredThread } from "./use-stored-thread.js";

const threadId = location.hash.slice(1) || crypto.randomUUID();
history.replaceState(null, "", `#${threadId}`);
addEventListener("hashchange", () => location.reload());

// Plain text, since CopilotKit's Markdown can stay a few words short of a fast reply's end.
const markdownRenderer = ({ content }) => <p style={{ whiteSpace: "pre-wrap" }}>{content}</p>;

function Approval({ interrupt: { id, metadata }, resolve }) {
  const [args, setArgs] = useState(JSON.stringify(metadata.args));
  const [problem, setProblem] = useState();
  function approve() {
    try {
      setProblem();
      resolve({ approved: true, editedArgs: { ...JSON.parse(args) } }, id);
    } catch (error) {
      setProblem(error.message);
    }
  }
  return (
    <fieldset aria-label="Approval" style={{ display: "flex", gap: 12 }}>
      <legend>Allow {metadata.name}?</legend>
      <input aria-label="Arguments" value={args} onChange={(event) => setArgs(event.target.value)} />
      <button onClick={approve}>Approve</button>
      <button onClick={() => resolve({ approved: false }, id)}>Reject</button>
      <p>{problem ?? metadata.error?.message}</p>
    </fieldset>
  );
}

function Chat() {
  const { copilotkit } = useCopilotKit();
  const { agent } = useAgent({ updates: [] });
  const [notes, setNotes] = useState([]);
  const [error, setError] = useState("");

  useStoredThread(threadId);
  useAgentContext({ description: "Notes on the page", value: notes });
  useDefaultRenderTool();
  useFrontendTool({
    name: "pin_note",
    description: "Pin a note to the page.",
    parameters: z.object({ text: z.string() }),
    async handler({ text }) {
      if (!text) throw new Error("A note cannot be empty.");
      setNotes((notes) => [...notes, text]);
      return "Pinned.";
    },
  });
  useInterrupt({
    render: ({ interrupts, resolve }) =>
      interrupts.map((each) => <Approval key={each.id} interrupt={each} resolve={resolve} />),
  });

  function regenerate() {
    const last = agent.messages.findLastIndex((message) => message.role === "user");
    agent.setMessages(agent.messages.slice(0, last + 1));
    copilotkit.runAgent({ agent });
  }

  return (
    <>
      <ul aria-label="Notes">{notes.map((note, n) => <li key={n}>{note}</li>)}</ul>
      <p role="alert" onClick={() => setError("")}>{error}</p>
      <CopilotChat
        attachments={{ enabled: true, accept: "image/*", maxSize: 50_000_000 }}
        messageView={{ assistantMessage: { onRegenerate: regenerate, markdownRenderer } }}
        onError={({ error }) => setError(error.message)}
      />
    </>
  );
}

// Without `hasExplicitThreadId={false}`, the chat would ask the runtime to replay its own copy.
createRoot(document.querySelector("#root")).render(
  <CopilotKitProvider runtimeUrl="/copilotkit" enableInspector={false}>
    <CopilotChatConfigurationProvider threadId={threadId} hasExplicitThreadId={false}>
      <Chat />
    </CopilotChatConfigurationProvider>
  </CopilotKitProvider>,
);
