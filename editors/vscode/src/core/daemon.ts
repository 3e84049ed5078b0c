/** The client of `org.agentguard.Daemon1`. It follows the daemon and the bus as they come and go. */

import { EventEmitter } from "node:events";

import { ConnectionClosedError, DBusError, messageType, Variant, type Message, type MessageBus } from "dbus-native";

import { openBus } from "./bus.ts";
import type { Agent, Approval, MergeOutcome, Reasons, ReviewNotes, Status, Task, Verdict } from "./records.ts";

const NAME = "org.agentguard.Daemon1";
const PATH = "/org/agentguard/Daemon1";
const DRIVER = "org.freedesktop.DBus";
const RECONNECT_MILLISECONDS = 3000;

const NO_DAEMON =
  "The daemon is not on the session bus. Fix: run `agentguard ls` in a terminal of this window. " +
  "After `agentguard daemon install` it starts by itself.";
const BUS_FIX =
  "Fix: install dbus-user-session and log in again, or start the editor or its server under `dbus-run-session`.";

type Options = Record<string, Variant>;

interface Methods {
  GetStatus(): Status;
  ListTasks(): Task[];
  GetTask(name: string): Task;
  ListAgents(options: Options): Agent[];
  StartTask(cwd: string, argv: string[], options: Options): string;
  SendPrompt(name: string, text: string, options: Options): string;
  GetTranscript(name: string): string;
  StopTask(name: string): void;
  RemoveTask(name: string, force: boolean): void;
  SyncTask(name: string, options: Options): unknown;
  GetReview(name: string, context: number): [string, ReviewNotes];
  ShowRelease(name: string, paths: string[]): [string, Reasons, string];
  Release(name: string, token: string): Task;
  CheckTask(name: string, argv: string[], options: Options): Verdict;
  PreviewMerge(name: string, options: Options): Verdict;
  MergeTask(name: string, how: string, options: Options): MergeOutcome;
  ListApprovals(): Approval[];
  Resolve(id: string, allow: boolean, scope: string): void;
}

export const SIGNATURES: Record<keyof Methods, string> = {
  GetStatus: "",
  ListTasks: "",
  GetTask: "s",
  ListAgents: "a{sv}",
  StartTask: "sasa{sv}",
  SendPrompt: "ssa{sv}",
  GetTranscript: "s",
  StopTask: "s",
  RemoveTask: "sb",
  SyncTask: "sa{sv}",
  GetReview: "su",
  ShowRelease: "sas",
  Release: "ss",
  CheckTask: "sasa{sv}",
  PreviewMerge: "sa{sv}",
  MergeTask: "ssa{sv}",
  ListApprovals: "",
  Resolve: "sbs",
};

/** Return the last part of a D-Bus error's name, such as `NoSuchTask`. */
export function kindOf(error: unknown): string | undefined {
  return error instanceof DBusError ? error.dbusName?.split(".").at(-1) : undefined;
}

export function messageOf(error: unknown): string {
  if (kindOf(error) === "UnknownMethod") {
    return "The daemon is older than this extension. Fix: upgrade agentguard, and run `agentguard daemon restart`.";
  }
  if (kindOf(error) === "NoReply" || error instanceof ConnectionClosedError) {
    return "The daemon left the bus before it answered. It may have done what you asked, so look before you try again.";
  }
  return error instanceof Error ? error.message : String(error);
}

/** Keeps a copy of the daemon's tasks and open approvals, and emits `change` when it or `problem` has changed. */
export class Daemon extends EventEmitter<{ change: [] }> {
  readonly tasks = new Map<string, Task>();
  readonly approvals = new Map<string, Approval>();
  /** Why there is no daemon, and what to do. It is undefined once the copy is current. */
  problem: string | undefined = "Connecting to the daemon…";
  /** The editor's variables, without those that only mean something to its own processes. */
  readonly env: Record<string, string>;

  private bus: MessageBus | undefined;
  private owner = "";
  private backlog: Message[] | undefined;
  private timer: NodeJS.Timeout | undefined;

  constructor(env: NodeJS.ProcessEnv) {
    super();
    const own = /^(VSCODE_|ELECTRON_|$)/;
    this.env = Object.fromEntries(
      Object.entries(env).flatMap(([key, value]) => (own.test(key) ? [] : [[key, value ?? ""]])),
    );
  }

  /** Connect anew. This starts the daemon if the bus knows how. A daemon that is stopped later stays stopped. */
  async connect(): Promise<void> {
    this.dispose();
    let bus: MessageBus | undefined;
    try {
      bus = this.bus = openBus(this.env);
      bus.connection.on("error", (error) => this.onBusLost(bus, error));
      bus.connection.on("close", (cause) => this.onBusLost(bus, cause ?? "it has ended"));
      bus.connection.on("message", (message) => this.onMessage(message));
      await bus.addMatch(`type='signal',sender='${DRIVER}',member='NameOwnerChanged',arg0='${NAME}'`);
      for (const member of ["TaskChanged", "TaskRemoved", "ApprovalRequested", "ApprovalChanged", "ApprovalResolved"]) {
        await bus.addMatch(`type='signal',sender='${NAME}',member='${member}'`);
      }
      await bus.startServiceByName(NAME, 0).catch(() => undefined); // without a service file it may still run
      const owner = await bus.getNameOwner(NAME).catch(() => "");
      if (bus === this.bus) await this.follow(owner);
    } catch (error) {
      this.onBusLost(bus, error);
    }
  }

  dispose(): void {
    clearTimeout(this.timer);
    const bus = this.bus;
    this.bus = undefined;
    this.owner = "";
    bus?.connection.stream.destroy();
  }

  /** Call a method, with no timeout: a check or a merge takes as long as it takes. */
  async call<M extends keyof Methods>(member: M, ...body: Parameters<Methods[M]>): Promise<ReturnType<Methods[M]>> {
    if (this.problem) throw new Error(this.problem);
    return this.invoke(member, ...body);
  }

  /** Return the options of a call that acts as the user, with these others. */
  options(others: Record<string, boolean | string> = {}): Options {
    const more = Object.entries(others).map(
      ([key, value]) => [key, new Variant(typeof value === "string" ? "s" : "b", value)] as const,
    );
    return { env: new Variant("a{ss}", Object.entries(this.env)), ...Object.fromEntries(more) };
  }

  private async invoke<M extends keyof Methods>(
    member: M,
    ...body: Parameters<Methods[M]>
  ): Promise<ReturnType<Methods[M]>> {
    if (!this.bus || !this.owner) throw new Error(NO_DAEMON);
    const given = body.length ? { signature: SIGNATURES[member], body } : {};
    return this.bus.invoke({ destination: this.owner, path: PATH, interface: NAME, member, ...given }, { timeout: 0 });
  }

  private onBusLost(bus: MessageBus | undefined, cause: unknown): void {
    if (bus !== this.bus) return;
    this.dispose();
    this.timer = setTimeout(() => void this.connect(), RECONNECT_MILLISECONDS);
    this.report(`There is no session bus: ${cause instanceof Error ? cause.message : String(cause)}. ${BUS_FIX}`);
  }

  /** Take the tasks and approvals from the name's new owner. Signals that come meanwhile are applied after them. */
  private async follow(owner: string): Promise<void> {
    this.owner = owner;
    if (!owner) return this.report(NO_DAEMON);
    const backlog: Message[] = (this.backlog = []);
    const isCurrent = () => this.owner === owner && this.backlog === backlog;
    try {
      if ((await this.bus?.getConnectionUnixUser(owner)) !== process.getuid?.()) {
        throw new Error(`${NAME} on the session bus is another user's. Fix: use a bus of your own.`);
      }
      const [tasks, approvals] = await Promise.all([this.invoke("ListTasks"), this.invoke("ListApprovals")]);
      if (!isCurrent()) return;
      this.tasks.clear();
      this.approvals.clear();
      for (const task of tasks) this.tasks.set(task.name, task);
      for (const approval of approvals) this.approvals.set(approval.id, approval);
      this.backlog = this.problem = undefined;
      for (const signal of backlog) this.apply(signal);
      this.emit("change");
    } catch (error) {
      if (!isCurrent()) return;
      this.owner = "";
      this.report(messageOf(error));
    }
  }

  private report(problem: string): void {
    this.problem = problem;
    this.tasks.clear();
    this.approvals.clear();
    this.emit("change");
  }

  private onMessage(message: Message): void {
    if (message.type !== messageType.signal) return;
    if (message.sender === DRIVER && message.member === "NameOwnerChanged") {
      void this.follow(String(message.body?.[2] ?? ""));
    } else if (message.sender === this.owner && this.backlog) {
      this.backlog.push(message);
    } else if (message.sender === this.owner) {
      this.apply(message);
      this.emit("change");
    }
  }

  private apply(signal: Message): void {
    const first = signal.body?.[0];
    switch (signal.member) {
      case "TaskChanged":
        this.tasks.set((first as Task).name, first as Task);
        break;
      case "TaskRemoved":
        this.tasks.delete(first as string);
        break;
      case "ApprovalRequested":
      case "ApprovalChanged":
        this.approvals.set((first as Approval).id, first as Approval);
        break;
      case "ApprovalResolved":
        this.approvals.delete(first as string);
    }
  }
}
