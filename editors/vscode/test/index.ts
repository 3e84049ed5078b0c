// One bundle and one process for all unit tests.

export * from "./bus.test.ts";
export * from "./manifest.test.ts";
export * from "./patch.test.ts";
export * from "./wording.test.ts";
