/** Finds the session bus and connects to it. */

import { statSync } from "node:fs";
import { createConnection } from "node:net";

import { createClient, type MessageBus } from "dbus-native";

/** Return the path of the bus's Unix socket. An abstract one begins with NUL. No other transport is used. */
export function socketOf(env: NodeJS.ProcessEnv): string {
  const address = env["DBUS_SESSION_BUS_ADDRESS"];
  if (!address) {
    if (env["XDG_RUNTIME_DIR"]) return `${env["XDG_RUNTIME_DIR"]}/bus`;
    throw new Error("neither DBUS_SESSION_BUS_ADDRESS nor XDG_RUNTIME_DIR is set");
  }
  const found = /(?:^|;)unix:(?:[^;]*,)?(path|abstract)=([^,;]+)/.exec(address);
  if (!found) throw new Error(`${address} is not a Unix socket`);
  return (found[1] === "abstract" ? "\0" : "") + decodeURIComponent(found[2] ?? "");
}

/** Connect to the bus. It vouches for the daemon, which gets the user's keys, so it must be the user's or root's. */
export function openBus(env: NodeJS.ProcessEnv): MessageBus {
  const path = socketOf(env);
  if (!path.startsWith("\0") && ![0, process.getuid?.()].includes(statSync(path).uid)) {
    throw new Error(`${path} belongs to another user`);
  }
  return createClient({ stream: createConnection({ path }), authMethods: ["EXTERNAL"], returnBigInt: false });
}
