// The parts of docs/openapi.json that the console reads. Enums are strings, since answers may gain values.

type Maybe<T> = T | null | undefined;
export type Labels = Record<string, string>;
export type Page<T> = { items: T[]; next_cursor: string | null };
export type Ended = { at: string; reason: string; cause: string; detail: Maybe<string> };
export type Rule = string | { host: string };
export type Policy = { egress?: { mode?: string; default?: string; allow?: Rule[]; ask?: Rule[]; deny?: Rule[] } };
export type Tenant = { name: string; quota: Record<string, Maybe<number>>; used: Record<string, number> };
export type Command = { command?: Maybe<string>; argv?: Maybe<string[]> };
export type Exit = { reason?: Maybe<string>; exit_code?: Maybe<number>; signal?: Maybe<number> };
export type Blocked = { host: string; port: Maybe<number>; reason: string; count: number };

export interface Sandbox {
  id: string;
  state: string;
  template: string;
  isolation: string;
  started_from: string;
  vcpus: number;
  memory_mib: number;
  disk_mib: number;
  labels: Labels;
  policy: Policy;
  created_at: string;
  expires_at: Maybe<string>;
  on_expiry: string;
  paused_for: Maybe<string>;
  ended: Maybe<Ended>;
}

export interface Usage {
  at: string;
  cpu_ms: number;
  memory_used_bytes: number;
  memory_total_bytes: number;
  disk_used_bytes: number;
  disk_total_bytes: number;
}

export interface Process extends Command {
  id: string;
  pty: boolean;
  user: string;
  started_at: string;
  stdout_bytes: number;
  stderr_bytes: number;
  exit: Maybe<Exit>;
}

export type OutputEvent =
  | { type: "stdout" | "stderr"; offset: number; data: string }
  | { type: "gap"; stream: "stdout" | "stderr"; from: number; to: number }
  | ({ type: "exit"; duration_ms: number; error: Maybe<string>; blocked: Blocked[] } & Exit)
  | { type: "start" | "keepalive" };

export interface FileInfo {
  name: string;
  path: string;
  encoded_path: string;
  type: string;
  size_bytes: number;
  mode: string;
  owner: string;
  modified_at: string;
  link_target: Maybe<string>;
}

export type Act = { type: string; operation?: string; field?: string; reference?: string; delete?: boolean };
export type Traffic = { host?: string; port?: number; method?: string; path?: string; acts?: Act[] };

export interface NetworkEvent extends Traffic {
  id: string;
  at: string;
  type: string;
  outcome?: string;
  reason?: Maybe<string>;
  rule?: Maybe<string>;
  protocol?: string;
  secret?: string;
  kind?: string;
  detail?: string;
  count?: number;
}

export interface Subject extends Traffic, Command {
  type: string;
  policy?: Policy;
  env?: Labels;
  cwd?: Maybe<string>;
  user?: Maybe<string>;
  stdin?: Maybe<string>;
  filesystem?: Maybe<object>;
  interactive?: boolean;
}

export interface Approval {
  id: string;
  sandbox_id: string;
  state: string;
  subject: Subject;
  created_at: string;
  expires_at: string;
  rule: Maybe<string>;
  reason: Maybe<string>;
  excerpt: Maybe<string>;
  answer: Maybe<{ lasts: string; comment: Maybe<string> }>;
}

export interface Host {
  host: string;
  port: Maybe<number>;
  allowed: number;
  observed: number;
  blocked: number;
  sent_bytes: number;
  received_bytes: number;
}

export interface Receipt {
  sandbox_id: string;
  template: string;
  image_digest: Maybe<string>;
  isolation: string;
  created_at: string;
  ended: Maybe<Ended>;
  policy_changes: number;
  hosts: Host[];
  approvals: Approval[];
  commands: (Command & Exit & { at: string; outcome: string; duration_ms: Maybe<number> })[];
  secrets: { secret: string; host: string; uses: number }[];
  violations: { kind: string; detail: string; reaction: string }[];
  peaks: { cpu_ms: number; memory_bytes: number; disk_bytes: number };
  omitted: Record<string, number>;
}

export interface Step {
  name: string;
  cell: Maybe<number>;
  state: string;
  exit_code: Maybe<number>;
  duration_ms: Maybe<number>;
  cache: Maybe<string>;
  blocked: Blocked[];
  tests: Maybe<{ passed: number; total: number; failures: { name: string; message: string }[] }>;
}

export interface Run {
  id: string;
  state: string;
  trusted: boolean;
  labels: Labels;
  steps: Step[];
  sandbox_ids: string[];
  created_at: string;
  started_at: Maybe<string>;
  ended_at: Maybe<string>;
  source: { repository: Maybe<string>; ref: Maybe<string>; commit: Maybe<string> };
  result: Maybe<{ reason: string; cause: Maybe<string>; detail: Maybe<string> }>;
}

export type Artifact = { id: string; name: string; step: string; size_bytes: number };

export type RunEvent =
  | { type: "note"; text: string }
  | { type: "step_started"; name: string; cell: Maybe<number> }
  | {
      type: "output";
      from: { process_id: string; kind: string; name: string; cell: Maybe<number> };
      stream: string;
      data: string;
    }
  | { type: "gap"; bytes: number }
  | { type: "step_ended"; step: Step }
  | { type: "ended" | "keepalive" };
