import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { test } from "node:test";

import { socketOf } from "../src/core/bus.ts";
import { Daemon } from "../src/core/daemon.ts";

test("the bus is found as the daemon finds it", () => {
  for (const [address, socket] of [
    ["unix:path=/a/bus", "/a/bus"],
    ["unix:guid=12,path=/a%20b/c%2cd", "/a b/c,d"],
    ["tcp:host=localhost,port=1;unix:abstract=/x,guid=12", "\0/x"],
    ["", "/runtime/bus"],
  ]) {
    assert.equal(socketOf({ DBUS_SESSION_BUS_ADDRESS: address, XDG_RUNTIME_DIR: "/runtime" }), socket);
  }
});

test("an address that is no Unix socket is refused", () => {
  for (const address of ["tcp:host=localhost,port=1", "unixexec:path=/bin/true", "autolaunch:", "unix:tmpdir=/tmp"]) {
    assert.throws(() => socketOf({ DBUS_SESSION_BUS_ADDRESS: address }), /is not a Unix socket/);
  }
  assert.throws(() => socketOf({}), /neither DBUS_SESSION_BUS_ADDRESS nor XDG_RUNTIME_DIR/);
});

test("the editor's own variables are not passed on", () => {
  assert.deepEqual(new Daemon({ HOME: "/h", VSCODE_IPC_HOOK_CLI: "/s", ELECTRON_RUN_AS_NODE: "1" }).env, {
    HOME: "/h",
  });
});

test("no bus, a bus without the daemon and a bus that ends each say what to do", async (context) => {
  const place = mkdtempSync(`${tmpdir()}/agentguard-`);
  const daemon = new Daemon({ XDG_RUNTIME_DIR: place });
  context.after(() => {
    daemon.dispose();
    rmSync(place, { recursive: true });
  });
  await daemon.connect();
  await assert.rejects(daemon.call("ListTasks"), /no session bus: ENOENT.* Fix: install dbus-user-session/);

  const policy = '<policy context="default"><allow send_destination="*"/><allow receive_sender="*"/></policy>';
  writeFileSync(`${place}/bus.conf`, `<busconfig><listen>unix:path=${place}/bus</listen>${policy}</busconfig>`);
  const bus = spawn("dbus-daemon", ["--print-address", `--config-file=${place}/bus.conf`]);
  context.after(() => bus.kill());
  await once(bus.stdout, "data");
  await daemon.connect();
  assert.match(daemon.problem ?? "", /not on the session bus. Fix: run `agentguard ls`/);

  bus.kill();
  await once(daemon, "change");
  assert.match(daemon.problem ?? "", /no session bus/);
});
