#include "workspace.h"

#define SLOT_BITS 8

typedef struct sized_operator {
  rafter_status (*ask)(const rf_call *call, const void *args, size_t *size);
  rafter_status (*run)(const rf_call *call, const void *args);
} sized_operator;

/* The GIL guards these. */
static struct remembered_size {
  uint64_t fingerprint;
  size_t size;
} remembered[1 << SLOT_BITS];

static rafter_status run_without_gil(const sized_operator *op, const rf_call *call,
                                     const void *args) {
  PyThreadState *thread = PyEval_SaveThread();
  const rafter_status status = op->run(call, args);
  PyEval_RestoreThread(thread);
  return status;
}

/* `workspace` and `size` point into `args`. */
static bool run(const sized_operator *op, rf_call *call, const void *args, void **workspace,
                size_t *size) {
  struct remembered_size *slot = &remembered[call->fingerprint >> (64 - SLOT_BITS)];
  if (slot->fingerprint == call->fingerprint) {
    *size = slot->size;
    if (!rf_call_workspace(call, *size, workspace)) return false;
    const rafter_status status = run_without_gil(op, call, args);
    if (status != RAFTER_INVALID_ARGUMENT) return rf_succeeded(status);
  }
  if (!rf_succeeded(op->ask(call, args, size)) || !rf_call_workspace(call, *size, workspace) ||
      !rf_succeeded(run_without_gil(op, call, args)))
    return false;
  *slot = (struct remembered_size){call->fingerprint, *size};
  return true;
}

#define DEFINE_RUN(name)                                                                           \
  static rafter_status ask_##name(const rf_call *call, const void *args, size_t *size) {           \
    return rafter_##name##_workspace_size(call->context, args, size);                              \
  }                                                                                                \
  static rafter_status run_##name(const rf_call *call, const void *args) {                         \
    return rafter_##name(call->context, args, call->stream);                                       \
  }                                                                                                \
  bool rf_run_##name(rf_call *call, rafter_##name##_args *args) {                                  \
    static const sized_operator op = {ask_##name, run_##name};                                     \
    return run(&op, call, args, &args->workspace, &args->workspace_size);                          \
  }

DEFINE_RUN(gemm)
DEFINE_RUN(attention)
DEFINE_RUN(experts)
DEFINE_RUN(moe)
