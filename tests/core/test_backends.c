/* Contexts, and which back end runs on which GPU. The GPUs are described, not present. */
#include <stdlib.h>

#include "core/kernels.h"
#include "support/test.h"

static const rafter_device cpu = {RAFTER_DEVICE_CPU, 0};
static const rafter_device gpu = {RAFTER_DEVICE_CUDA, 0};
static const int supported_capabilities[] = {80, 86, 87, 89, 90, 100, 103, 110, 120, 121};

static rafter_context context_for(int capability) {
  return (rafter_context){.device = gpu, .gpu = {.name = "Described", .capability = capability}};
}

static rafter_backend selected(const rafter_context *context, rf_operator op, int requested,
                               rafter_device device) {
  rafter_backend backend = RAFTER_BACKEND_AUTO;
  assert_ok(rf_select_backend(context, op, requested, device, &backend));
  return backend;
}

static rafter_status select_gemm(const rafter_context *context, int requested,
                                 rafter_device device) {
  rafter_backend backend = RAFTER_BACKEND_AUTO;
  return rf_select_backend(context, RF_OP_GEMM, requested, device, &backend);
}

static rafter_backend own_backend(int capability) {
  if (capability == 90) return RAFTER_BACKEND_SM90;
#if !RAFTER_WITH_CUDA || defined(RAFTER_WITH_BLACKWELL)
  if (capability == 100 || capability == 103) return RAFTER_BACKEND_SM100;
  if (capability == 120 || capability == 121) return RAFTER_BACKEND_SM120;
#endif
  return RAFTER_BACKEND_SM80;
}

static void each_gpu_gets_its_own_kernels_and_else_the_portable_ones(void **state) {
  const rafter_backend portable = RAFTER_BACKEND_SM80;
  for (int i = 0; i < RF_COUNT(supported_capabilities); i++) {
    const rafter_context context = context_for(supported_capabilities[i]);
    const rafter_backend own = own_backend(supported_capabilities[i]);
    const rafter_backend asked[] = {RAFTER_BACKEND_AUTO, own};
    for (int j = 0; j < RF_COUNT(asked); j++) {
      assert_int_equal(selected(&context, RF_OP_GEMM, asked[j], gpu), own);
      assert_int_equal(selected(&context, RF_OP_MOE, asked[j], gpu),
                       own == RAFTER_BACKEND_SM120 ? portable : own);
      assert_int_equal(selected(&context, RF_OP_ATTENTION, asked[j], gpu),
                       own == RAFTER_BACKEND_SM90 ? own : portable);
      assert_int_equal(selected(&context, RF_OP_QUANTIZE, asked[j], gpu), portable);
    }
    assert_int_equal(selected(&context, RF_OP_GEMM, portable, gpu), portable);
    for (rafter_backend other = RAFTER_BACKEND_SM90; other <= RAFTER_BACKEND_SM120; other++)
      if (other != own)
        assert_refused(select_gemm(&context, other, gpu), RAFTER_UNSUPPORTED_HARDWARE,
                       "sm90 needs 9.0, sm100 ");
  }
}

static void an_older_gpu_is_refused_by_name(void **state) {
  const rafter_context turing = context_for(75);
  assert_refused(select_gemm(&turing, RAFTER_BACKEND_AUTO, gpu), RAFTER_UNSUPPORTED_HARDWARE,
                 "Described (compute capability 7.5)");
  assert_int_equal(selected(&turing, RF_OP_GEMM, RAFTER_BACKEND_AUTO, cpu), RAFTER_BACKEND_CPU);
}

static void the_call_overrides_the_environment(void **state) {
  rafter_context context = context_for(90);
  context.default_backend = RAFTER_BACKEND_SM80;
  assert_int_equal(selected(&context, RF_OP_GEMM, RAFTER_BACKEND_AUTO, gpu), RAFTER_BACKEND_SM80);
  assert_int_equal(selected(&context, RF_OP_GEMM, RAFTER_BACKEND_SM90, gpu), RAFTER_BACKEND_SM90);
  assert_int_equal(selected(&context, RF_OP_GEMM, RAFTER_BACKEND_AUTO, cpu), RAFTER_BACKEND_CPU);
}

static void tensors_never_change_sides(void **state) {
  rafter_context context = context_for(90);
  assert_refused(select_gemm(&context, RAFTER_BACKEND_CPU, gpu), RAFTER_INVALID_ARGUMENT,
                 "backend is cpu, but the tensors are on cuda:0");
  assert_refused(select_gemm(&context, RAFTER_BACKEND_SM90, cpu), RAFTER_INVALID_ARGUMENT,
                 "the tensors are on the host");
  context.default_backend = RAFTER_BACKEND_CPU;
  assert_refused(select_gemm(&context, RAFTER_BACKEND_AUTO, gpu), RAFTER_INVALID_ARGUMENT,
                 "RAFTER_BACKEND is cpu");
}

static void a_wrong_context_or_back_end_is_refused(void **state) {
  const rafter_context context = context_for(90);
  const rafter_device second = {RAFTER_DEVICE_CUDA, 1};
  assert_refused(select_gemm(&context, RAFTER_BACKEND_AUTO, second), RAFTER_INVALID_ARGUMENT,
                 "on cuda:1, but the context is for cuda:0");
  assert_refused(select_gemm(&(rafter_context){.device = cpu}, RAFTER_BACKEND_AUTO, gpu),
                 RAFTER_INVALID_ARGUMENT, "the context is for cpu");
  assert_refused(select_gemm(NULL, RAFTER_BACKEND_AUTO, cpu), RAFTER_INVALID_ARGUMENT, "NULL");
  assert_refused(select_gemm(&context, -1, gpu), RAFTER_INVALID_ARGUMENT, "backend is -1");
  assert_refused(select_gemm(&context, 99, gpu), RAFTER_INVALID_ARGUMENT, "backend is 99");
}

static void names_are_read_back(void **state) {
  rafter_backend backend = RAFTER_BACKEND_AUTO;
  for (int i = 0; i < rf_kernel_count; i++) {
    assert_ok(rafter_backend_from_name(rafter_backend_name(rf_kernels[i].backend), &backend));
    assert_int_equal(backend, rf_kernels[i].backend);
  }
  assert_refused(rafter_backend_from_name("sm70", &backend), RAFTER_INVALID_ARGUMENT, "\"sm70\"");
  assert_refused(rafter_backend_from_name(NULL, &backend), RAFTER_INVALID_ARGUMENT, "NULL");
}

static int clear_environment(void **state) { return unsetenv("RAFTER_BACKEND"); }

static void a_context_reads_the_environment(void **state) {
  rafter_context *context = NULL;
  setenv("RAFTER_BACKEND", "SM80", 1);
  assert_ok(rafter_context_create(cpu, &context));
  assert_int_equal(context->default_backend, RAFTER_BACKEND_SM80);
  rafter_context_destroy(context);
  setenv("RAFTER_BACKEND", "fastest", 1);
  assert_refused(rafter_context_create(cpu, &context), RAFTER_INVALID_ARGUMENT,
                 "RAFTER_BACKEND: backend is \"fastest\"");
  assert_null(context);
}

static void a_context_needs_a_device_that_exists(void **state) {
  rafter_context *context = NULL;
  const int count = rafter_gpu_count();
  assert_int_equal(rafter_context_create((rafter_device){RAFTER_DEVICE_CUDA, count}, &context),
                   count ? RAFTER_INVALID_ARGUMENT : RAFTER_UNSUPPORTED_HARDWARE);
  assert_refused(rafter_context_create((rafter_device){7, 0}, &context), RAFTER_INVALID_ARGUMENT,
                 "device.type is 7");
  assert_null(context);
  assert_refused(rafter_context_create(cpu, NULL), RAFTER_INVALID_ARGUMENT, "context is NULL");
}

static void a_real_gpu_is_described_in_the_right_units(void **state) {
  skip_without_gpu();
  rf_gpu found;
  assert_ok(rf_gpu_query(0, &found));
  assert_in_range(found.sm_count, 1, 1024);
  assert_in_range(found.block_shared_bytes, 48 << 10, found.sm_shared_bytes);
  assert_true(found.clock_hz > 3e8 && found.clock_hz < 5e9);
  assert_true(found.memory_bytes_per_second > 2e10 && found.memory_bytes_per_second < 5e13);
  for (int size = 1; size <= RF_MAX_CLUSTER; size++)
    assert_in_range(found.resident_clusters[size] * size, 0, found.sm_count);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(each_gpu_gets_its_own_kernels_and_else_the_portable_ones),
      cmocka_unit_test(an_older_gpu_is_refused_by_name),
      cmocka_unit_test(the_call_overrides_the_environment),
      cmocka_unit_test(tensors_never_change_sides),
      cmocka_unit_test(a_wrong_context_or_back_end_is_refused),
      cmocka_unit_test(names_are_read_back),
      cmocka_unit_test_teardown(a_context_reads_the_environment, clear_environment),
      cmocka_unit_test(a_context_needs_a_device_that_exists),
      cmocka_unit_test(a_real_gpu_is_described_in_the_right_units),
  };
  return cmocka_run_group_tests(tests, clear_environment, NULL);
}
