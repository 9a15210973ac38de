// An adapter for an idempotent service that sends through `fetch`, and so through `wasi:http`.
// It reports status 500 as a final failure through the `refinements` export.

let hasFailed = false;

export const participant = {
  describe: (settings) => ({
    problems: [],
    operations: [{ modes: ["two-phase", "saga"], idempotent: ["prepare", "commit", "compensate"] }],
    needs: { urls: [JSON.parse(settings).url].filter(Boolean), secrets: [], cache: false },
    reusable: false,
  }),
  prepare: (call) => performPhase(call, "prepare"),
  commit: (call) => performPhase(call, "commit"),
  compensate: (call) => performPhase(call, "compensate"),
  resolve: () => ({ tag: "cannot-tell", val: "the service has no lookup" }),
};

export const refinements = {
  getMinimumSettle: () => undefined,
  usesLocks: () => false,
  getLockKeys: () => [],
  hasFailed: () => hasFailed,
  isRejected: () => false,
  getRetryDelay: () => undefined,
  isParticipantAvailable: () => undefined,
};

async function performPhase(call, phase) {
  try {
    const response = await fetch(`${JSON.parse(call.settings).url}/${call.operation}/${phase}`, {
      method: "POST",
      headers: { "Idempotency-Key": call.idempotencyKey },
      body: call.input,
    });
    hasFailed = response.status === 500;
    return { tag: response.ok ? "applied" : "unknown", val: await response.text() };
  } catch (error) {
    return { tag: "unknown", val: String(error) };
  }
}
