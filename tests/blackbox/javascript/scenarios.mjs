// Usage: node scenarios.mjs NAME. test_e2b_javascript.py runs each of them.

import assert from "node:assert/strict";
import { randomBytes, randomUUID } from "node:crypto";
import { setTimeout as pause } from "node:timers/promises";

import { Sandbox as Interpreter } from "@e2b/code-interpreter";
import * as e2b from "e2b";

const { Sandbox } = e2b;
const PATIENCE_MS = 100_000;

async function until(condition, what) {
  const deadline = Date.now() + PATIENCE_MS;
  while (!(await condition())) {
    assert.ok(Date.now() < deadline, `gave up waiting for ${what}`);
    await pause(50);
  }
}

async function listed(query) {
  const [pages, ids] = [Sandbox.list({ query, limit: 1 }), []];
  while (pages.hasNext) ids.push(...(await pages.nextItems()).map((info) => info.sandboxId));
  return ids;
}

const scenarios = {
  async commands(create) {
    const { commands, files } = await create(Sandbox, { envs: { OUTER: "sandbox" } });
    const plain = await commands.run("echo $OUTER $INNER $PWD; whoami >&2", { envs: { INNER: "é" }, cwd: "/tmp" });
    assert.deepEqual([plain.exitCode, plain.stdout, plain.stderr], [0, "sandbox é /tmp\n", "user\n"]);
    await assert.rejects(commands.run("exit 3"), (error) => error instanceof e2b.CommandExitError && error.exitCode === 3);
    await assert.rejects(commands.run("sleep 1000", { timeoutMs: 1000 }), e2b.TimeoutError);

    // It ends only if its first line arrives while it runs.
    const streamed = await commands.run("echo first; until [ -e gate ]; do sleep 0.1; done; echo second", {
      onStdout: async (text) => void (text.includes("first") && (await files.write("gate", ""))),
    });
    assert.equal(streamed.stdout, "first\nsecond\n");

    const upper = await commands.run("tr a-z A-Z", { background: true, stdin: true });
    await commands.sendStdin(upper.pid, "typed ");
    await upper.sendStdin(new TextEncoder().encode("in"));
    await upper.closeStdin();
    assert.equal((await upper.wait()).stdout, "TYPED IN");

    const sleeper = await commands.run("sleep 1000", { background: true });
    await sleeper.disconnect();
    assert.ok((await commands.list()).some(({ pid }) => pid === sleeper.pid));
    const again = await commands.connect(sleeper.pid);
    assert.equal(await commands.kill(sleeper.pid), true);
    await assert.rejects(again.wait(), e2b.CommandExitError);
    await assert.rejects(commands.run(`kill -0 ${sleeper.pid}`), e2b.CommandExitError);
    assert.equal(await commands.kill(sleeper.pid), false);
  },

  async files(create) {
    const { files } = await create(Sandbox);
    const bytes = randomBytes(300_000);
    assert.equal((await files.write("a b/bytes", new Blob([bytes]))).path, "/home/user/a b/bytes");
    assert.ok(bytes.equals(await files.read("a b/bytes", { format: "bytes" })));
    await files.write([
      { path: "a b/deep/one", data: "één" },
      { path: "a b/two", data: "2" },
    ]);
    assert.equal(await files.read("~/a b/deep/one"), "één");
    const entries = await files.list("a b", { depth: 2 });
    assert.deepEqual(
      entries.map(({ name, type }) => `${name} ${type}`),
      ["bytes file", "deep dir", "one file", "two file"],
    );
    const { size, owner } = await files.getInfo("a b/bytes");
    assert.deepEqual([size, owner], [bytes.length, "user"]);
    assert.deepEqual([await files.makeDir("made"), await files.makeDir("made")], [true, false]);
    assert.equal((await files.rename("a b/two", "made/three")).name, "three");
    await files.remove("a b");
    assert.deepEqual([await files.exists("a b"), await files.exists("made/three")], [false, true]);
    await assert.rejects(files.read("a b/bytes"), e2b.FileNotFoundError);
  },

  async watch(create) {
    const { files } = await create(Sandbox);
    await files.makeDir("watched/below");
    const seen = [];
    const watch = await files.watchDir("watched", ({ type, name }) => void seen.push(`${type} ${name}`), {
      recursive: true,
    });
    await files.write("watched/below/new", "text");
    await files.remove("watched/below/new");
    await until(() => seen.includes("remove below/new"), "the removal's event");
    assert.equal(seen[0], "create below/new");
    assert.ok(seen.includes("write below/new"), seen.join());
    await watch.stop();
    await assert.rejects(files.watchDir("absent", assert.fail), e2b.FileNotFoundError);
  },

  async pty(create) {
    const { pty } = await create(Sandbox);
    let screen = "";
    const onData = (data) => void (screen += Buffer.from(data));
    const terminal = await pty.create({ cols: 91, rows: 23, onData, timeoutMs: 0 });
    const type = (line) => pty.sendInput(terminal.pid, Buffer.from(`${line}\n`));
    await type("stty size");
    await until(() => screen.includes("23 91"), "the first size");
    await pty.resize(terminal.pid, { cols: 120, rows: 40 });
    await type("stty size; exit 0");
    assert.equal((await terminal.wait()).exitCode, 0);
    assert.match(screen, /40 120/);
  },

  async lifecycle(create) {
    const metadata = { "test run": `a&b=${randomUUID()}` };
    const [first, second] = [await create(Sandbox, { metadata }), await create(Sandbox, { metadata })];
    assert.deepEqual(await listed({ metadata }), [second.sandboxId, first.sandboxId]);
    assert.deepEqual((await first.getInfo()).metadata, metadata);

    const reader = await first.commands.run("read line; echo got $line", { background: true, stdin: true, timeoutMs: 0 });
    await reader.disconnect();
    assert.deepEqual([await first.pause(), await first.pause(), await first.isRunning()], [true, false, false]);
    assert.deepEqual(await listed({ metadata, state: ["paused"] }), [first.sandboxId]);
    const resumed = await Sandbox.connect(first.sandboxId);
    const again = await resumed.commands.connect(reader.pid);
    await resumed.commands.sendStdin(reader.pid, "through\n");
    assert.equal((await again.wait()).stdout, "got through\n");

    assert.deepEqual([await Sandbox.kill(second.sandboxId), await Sandbox.kill(second.sandboxId)], [true, false]);
    assert.deepEqual(await listed({ metadata }), [first.sandboxId]);
    await assert.rejects(Sandbox.connect(second.sandboxId), e2b.SandboxNotFoundError);
    await assert.rejects(Sandbox.create({ apiKey: `e2b_${"0".repeat(40)}` }), e2b.AuthenticationError);
  },

  async signed_urls(create) {
    const sandbox = await create(Sandbox);
    const body = new FormData();
    body.append("file", new Blob(["signed"]), "ignored");
    const upload = await fetch(await sandbox.uploadUrl("up load.txt"), { method: "POST", body });
    assert.equal(upload.status, 200, await upload.text());
    const url = await sandbox.downloadUrl("up load.txt", { useSignatureExpiration: 600 });
    assert.equal(await (await fetch(url)).text(), "signed");

    const elsewhere = new URL(url);
    elsewhere.searchParams.set("path", "/etc/passwd");
    assert.equal((await fetch(elsewhere)).status, 401);
    const expired = await fetch(await sandbox.downloadUrl("up load.txt", { useSignatureExpiration: -10 }));
    assert.deepEqual(await expired.json(), { code: 401, message: "signature is already expired" });
  },

  async run_code(create) {
    const sandbox = await create(Interpreter, { envs: { OUTER: "sandbox" } });
    await sandbox.runCode("import os, time, pandas; kept = 21");
    const cell = await sandbox.runCode("print(os.environ['OUTER'], os.environ['INNER']); kept * 2", {
      envs: { INNER: "call" },
    });
    assert.deepEqual([cell.text, cell.logs.stdout.join(""), cell.executionCount], ["42", "sandbox call\n", 2]);
    const [table] = (await sandbox.runCode("pandas.DataFrame({'a': [1, 2]})")).results;
    assert.deepEqual([table.data, table.html.includes("<table")], [{ a: [1, 2] }, true]);
    assert.equal((await sandbox.runCode("1 / 0")).error.name, "ZeroDivisionError");
    await assert.rejects(sandbox.runCode("1", { language: "javascript" }), /'javascript' is not supported/);
    assert.deepEqual(await sandbox.listCodeContexts(), [{ id: "default", language: "python", cwd: "/home/user" }]);

    await assert.rejects(sandbox.runCode("time.sleep(1000)", { timeoutMs: 1500 }), e2b.TimeoutError);
    assert.equal((await sandbox.runCode("kept")).text, "21");
  },
};

const made = [];
try {
  await scenarios[process.argv[2]](async (kind, options) => {
    made.push(await kind.create(options));
    return made.at(-1);
  });
} finally {
  await Promise.all(made.map((sandbox) => sandbox.kill()));
}
console.log("passed");
