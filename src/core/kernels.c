#include "core/kernels.h"

#include <limits.h>
#include <strings.h>

#include "core/tensor.h"

#if RAFTER_WITH_CUDA && !defined(RAFTER_WITH_BLACKWELL)
#define LACKS_BLACKWELL 1
#define BLACKWELL_NEEDS "sm100 and sm120 need a build with -DRAFTER_BLACKWELL=ON"
#else
#define LACKS_BLACKWELL 0
#define BLACKWELL_NEEDS "sm100 needs 10.x, and sm120 needs 12.x"
#endif

const rf_kernel rf_kernels[] = {
    {RF_OP_QUANTIZE, RAFTER_BACKEND_SM80, 80, INT_MAX},
    {RF_OP_QUANTIZE, RAFTER_BACKEND_CPU, 0, 0},
    {RF_OP_GEMM, RAFTER_BACKEND_SM120, 120, 129},
    {RF_OP_GEMM, RAFTER_BACKEND_SM100, 100, 109},
    {RF_OP_GEMM, RAFTER_BACKEND_SM90, 90, 90},
    {RF_OP_GEMM, RAFTER_BACKEND_SM80, 80, INT_MAX},
    {RF_OP_GEMM, RAFTER_BACKEND_CPU, 0, 0},
    {RF_OP_ATTENTION, RAFTER_BACKEND_SM90, 90, 90},
    {RF_OP_ATTENTION, RAFTER_BACKEND_SM80, 80, INT_MAX},
    {RF_OP_ATTENTION, RAFTER_BACKEND_CPU, 0, 0},
    {RF_OP_MOE, RAFTER_BACKEND_SM100, 100, 109},
    {RF_OP_MOE, RAFTER_BACKEND_SM90, 90, 90},
    {RF_OP_MOE, RAFTER_BACKEND_SM80, 80, INT_MAX},
    {RF_OP_MOE, RAFTER_BACKEND_CPU, 0, 0},
    {RF_OP_ATTENTION_BACKWARD, RAFTER_BACKEND_SM90, 90, 90},
    {RF_OP_ATTENTION_BACKWARD, RAFTER_BACKEND_SM80, 80, INT_MAX},
    {RF_OP_ATTENTION_BACKWARD, RAFTER_BACKEND_CPU, 0, 0},
    {RF_OP_MOE_BACKWARD, RAFTER_BACKEND_SM90, 90, 90},
    {RF_OP_MOE_BACKWARD, RAFTER_BACKEND_SM80, 80, INT_MAX},
    {RF_OP_MOE_BACKWARD, RAFTER_BACKEND_CPU, 0, 0},
};
const int rf_kernel_count = RF_COUNT(rf_kernels);

static const char *const operator_names[] = {
    [RF_OP_QUANTIZE] = "quantize",
    [RF_OP_GEMM] = "gemm",
    [RF_OP_ATTENTION] = "attention",
    [RF_OP_MOE] = "moe",
    [RF_OP_ATTENTION_BACKWARD] = "attention-backward",
    [RF_OP_MOE_BACKWARD] = "moe-backward",
};

static const char *const backend_names[] = {
    [RAFTER_BACKEND_AUTO] = "auto",   [RAFTER_BACKEND_CPU] = "cpu",
    [RAFTER_BACKEND_SM80] = "sm80",   [RAFTER_BACKEND_SM90] = "sm90",
    [RAFTER_BACKEND_SM100] = "sm100", [RAFTER_BACKEND_SM120] = "sm120",
};
#define BACKEND_CHOICES "auto, cpu, sm80, sm90, sm100 or sm120"

static bool is_backend(int value) { return value >= 0 && value < RF_COUNT(backend_names); }

const char *rf_operator_name(rf_operator op) { return operator_names[op]; }

const char *rafter_backend_name(rafter_backend backend) {
  return is_backend((int)backend) ? backend_names[backend] : "unknown";
}

rafter_status rafter_backend_from_name(const char *name, rafter_backend *backend) {
  if (!name || !backend) return RF_INVALID("%s is NULL", name ? "backend" : "name");
  for (int i = 0; i < RF_COUNT(backend_names); i++)
    if (strcasecmp(name, backend_names[i]) == 0) {
      *backend = (rafter_backend)i;
      return RAFTER_OK;
    }
  return RF_INVALID("backend is \"%.40s\"; it must be " BACKEND_CHOICES, name);
}

bool rf_kernel_runs(const rf_kernel *kernel, const rafter_context *context) {
  if (kernel->backend == RAFTER_BACKEND_CPU) return true;
  /* Without its own kernels, Blackwell runs the portable ones. A GPU with a calibration is one that
   * the lab describes, and its predictions are the same in every build. */
  if (LACKS_BLACKWELL && kernel->min_capability >= 100 && !context->gpu.calibration) return false;
  return context->gpu.capability >= kernel->min_capability &&
         context->gpu.capability <= kernel->max_capability;
}

static bool backend_runs(rafter_backend backend, const rafter_context *context) {
  for (int i = 0; i < rf_kernel_count; i++)
    if (rf_kernels[i].backend == backend && rf_kernel_runs(&rf_kernels[i], context)) return true;
  return false;
}

static rafter_status select_for_gpu(const rafter_context *context, rf_operator op,
                                    rafter_backend wanted, rafter_backend *backend) {
  const rf_gpu *gpu = &context->gpu;
  if (wanted == RAFTER_BACKEND_AUTO || backend_runs(wanted, context))
    for (int i = 0; i < rf_kernel_count; i++) {
      const rf_kernel *kernel = &rf_kernels[i];
      if (kernel->op != op || kernel->backend == RAFTER_BACKEND_CPU) continue;
      if (!rf_kernel_runs(kernel, context)) continue;
      if (wanted == RAFTER_BACKEND_AUTO || kernel->backend == wanted ||
          kernel->backend == RAFTER_BACKEND_SM80) {
        *backend = kernel->backend;
        return RAFTER_OK;
      }
    }
  return RF_FAIL(RAFTER_UNSUPPORTED_HARDWARE,
                 "backend %s has no %s kernel for %s (compute capability %d.%d); sm80 needs 8.0 or "
                 "later, sm90 needs 9.0, " BLACKWELL_NEEDS,
                 backend_names[wanted], operator_names[op], gpu->name, gpu->capability / 10,
                 gpu->capability % 10);
}

rafter_status rf_select_backend(const rafter_context *context, rf_operator op, int requested,
                                rafter_device device, rafter_backend *backend) {
  if (!context) return RF_INVALID("context is NULL; make one with rafter_context_create");
  if (!is_backend(requested))
    return RF_INVALID("backend is %d; it must be " BACKEND_CHOICES, requested);
  if (device.type == RAFTER_DEVICE_CPU) {
    /* $RAFTER_BACKEND chooses among GPU kernels; a program still prepares weights on the host. */
    if (requested != RAFTER_BACKEND_AUTO && requested != RAFTER_BACKEND_CPU)
      return RF_INVALID("backend is %s, but the tensors are on the host; move them to a GPU or "
                        "use backend cpu",
                        backend_names[requested]);
    *backend = RAFTER_BACKEND_CPU;
    return RAFTER_OK;
  }
  const rafter_backend wanted = requested ? (rafter_backend)requested : context->default_backend;
  if (wanted == RAFTER_BACKEND_CPU)
    return RF_INVALID("%s is cpu, but the tensors are on %s; copy them to the host or use a GPU "
                      "back end",
                      requested ? "backend" : "RAFTER_BACKEND", rf_device_text(device).text);
  if (!rf_same_device(device, context->device))
    return RF_INVALID("the tensors are on %s, but the context is for %s; make one for their device",
                      rf_device_text(device).text, rf_device_text(context->device).text);
  return select_for_gpu(context, op, wanted, backend);
}
