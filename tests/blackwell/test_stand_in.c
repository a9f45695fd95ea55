/* Runs the sm100 and sm120 back ends on any GPU, with all but CUTLASS's own kernels: the plans, the
 * workspace, the passes, the joining of K's halves and the stores. */
#include "support/backends.h"
#include "tests/blackwell/fixture.h"
#include "tests/blackwell/stand_in.h"

static int launches;

/* The linker takes this one, and leaves the library's out. */
rafter_status rf_cutlass_run(rf_cutlass_variant variant, const rf_cutlass_call *call,
                             rafter_stream stream) {
  launches++;
  return RF_WITH_CUDA(launch_stand_in(variant, call, stream));
}

static void assert_passes_as(const rf_gpu *gpu, rafter_backend backend, const rf_suite *suite) {
  skip_without_gpu();
  if (!rf_cutlass_preparer(RF_SM100_NVFP4_128X64)) skip();
  assert_ok(rf_rig_open(backend, false, &rig));
  rf_gpu *described = &rig.context->gpu;
  if (described->block_shared_bytes < gpu->block_shared_bytes) skip();
  described->capability = gpu->capability;
  launches = 0;
  assert_suite_passes(suite);
  assert_true(launches > 0);
}

static void the_gemm_passes_as_sm100(void **state) {
  assert_passes_as(&test_b200, RAFTER_BACKEND_SM100, &rf_gemm_suite);
}

static void the_gemm_passes_as_sm120(void **state) {
  assert_passes_as(&test_rtx5090, RAFTER_BACKEND_SM120, &rf_gemm_suite);
}

static void experts_pass_as_sm100(void **state) {
  assert_passes_as(&test_b200, RAFTER_BACKEND_SM100, &rf_moe_suite);
}

/* Its forward passes keep their preactivations. */
static void training_passes_as_sm100(void **state) {
  assert_passes_as(&test_b200, RAFTER_BACKEND_SM100, &rf_moe_backward_suite);
}

static int close_rig(void **state) {
  rf_rig_close(&rig);
  return 0;
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test_teardown(the_gemm_passes_as_sm100, close_rig),
      cmocka_unit_test_teardown(the_gemm_passes_as_sm120, close_rig),
      cmocka_unit_test_teardown(experts_pass_as_sm100, close_rig),
      cmocka_unit_test_teardown(training_passes_as_sm100, close_rig),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
