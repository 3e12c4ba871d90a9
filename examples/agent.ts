// An agent that answers a question by writing Python, which runs in a sandbox.
// Usage: node agent.js QUESTION

import { Sandbox, TimeoutError } from "@e2b/code-interpreter";

const SETTINGS = ["E2B_API_URL", "E2B_SANDBOX_URL", "OPENAI_BASE_URL", "OPENAI_API_KEY", "OPENAI_MODEL"];
const MAX_TURNS = 10;
const MAX_OUTPUT = 4000;
const CELL_SECONDS = 60;
const TOOL = {
  name: "run_python",
  description: "Runs a cell in a Jupyter kernel, which keeps its variables. Gives the output.",
  parameters: { type: "object", properties: { code: { type: "string" } }, required: ["code"] },
};

interface Message {
  role: "user" | "assistant" | "tool";
  content: string | null;
  tool_calls?: { id: string; function: { name: string; arguments: string } }[];
  tool_call_id?: string;
}

async function askModel(messages: Message[]): Promise<Message> {
  const { OPENAI_BASE_URL = "", OPENAI_API_KEY, OPENAI_MODEL } = process.env;
  const response = await fetch(`${OPENAI_BASE_URL.replace(/\/$/, "")}/chat/completions`, {
    method: "POST",
    headers: { Authorization: `Bearer ${OPENAI_API_KEY}`, "Content-Type": "application/json" },
    body: JSON.stringify({ model: OPENAI_MODEL, messages, tools: [{ type: "function", function: TOOL }] }),
    signal: AbortSignal.timeout(300_000),
  });
  if (!response.ok) throw new Error(`the model answered ${response.status}: ${await response.text()}`);
  const { choices } = (await response.json()) as { choices: [{ message: Message }] };
  return choices[0].message;
}

function codeIn(argumentText: string): unknown {
  try {
    return JSON.parse(argumentText).code;
  } catch {
    return undefined;
  }
}

/** The model's mistakes go back to it as text, so that it can try again. */
async function runPython(sandbox: Sandbox, argumentText: string): Promise<string> {
  const code = codeIn(argumentText);
  if (typeof code !== "string") return "The arguments must be a JSON object with `code`.";
  try {
    const { logs, results, error } = await sandbox.runCode(code, { timeoutMs: CELL_SECONDS * 1000 });
    const shown = results.map((result) => `${result.text}\n`);
    return [...logs.stdout, ...logs.stderr, ...shown, error?.traceback ?? ""].join("").slice(-MAX_OUTPUT);
  } catch (error) {
    if (error instanceof TimeoutError) return `Interrupted after ${CELL_SECONDS} seconds.`;
    throw error;
  }
}

async function answer(question: string): Promise<string> {
  const messages: Message[] = [{ role: "user", content: question }];
  const sandbox = await Sandbox.create({ timeoutMs: 900_000 });
  try {
    for (let turn = 0; turn < MAX_TURNS; turn++) {
      const reply = await askModel(messages);
      messages.push(reply);
      if (!reply.tool_calls?.length) return reply.content ?? "";
      for (const call of reply.tool_calls) {
        const content = await runPython(sandbox, call.function.arguments);
        messages.push({ role: "tool", tool_call_id: call.id, content });
      }
    }
    throw new Error(`no answer after ${MAX_TURNS} turns`);
  } finally {
    await sandbox.kill();
  }
}

// Without its two URLs, the SDK would send the key to E2B's own service.
const missing = SETTINGS.filter((name) => !process.env[name]);
const question = process.argv[2];
if (missing.length > 0 || !question) {
  console.error(missing.length > 0 ? `set ${missing.join(", ")}` : "usage: node agent.js QUESTION");
  process.exit(1);
}
console.log(await answer(question));
