/* Messages, and structs from older and newer programs. */
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "core/status.h"
#include "support/test.h"

/* One argument struct as three releases declare it. The library is the second. */
typedef struct first_args {
  size_t struct_size;
  int64_t a;
} first_args;

typedef struct second_args {
  size_t struct_size;
  int64_t a, b;
} second_args;

typedef struct third_args {
  size_t struct_size;
  int64_t a, b, c;
} third_args;

static rafter_status read_args(const void *given, second_args *copy) {
  *copy = (second_args){.a = -1, .b = -1};
  return rf_read_struct("args", given, sizeof(first_args), copy, sizeof *copy);
}

static void an_older_struct_gets_defaults(void **state) {
  second_args copy;
  assert_ok(read_args(&(first_args){RAFTER_ARGS(first_args), .a = 7}, &copy));
  assert_int_equal(copy.a, 7);
  assert_int_equal(copy.b, 0);
}

static void a_newer_struct_is_read_if_its_new_fields_are_zero(void **state) {
  third_args given = {RAFTER_ARGS(third_args), .a = 7, .b = 8};
  second_args copy;
  assert_ok(read_args(&given, &copy));
  assert_int_equal(copy.a, 7);
  assert_int_equal(copy.b, 8);
  for (int bit = 0; bit < 64; bit++) {
    given.c = (int64_t)(UINT64_C(1) << bit);
    assert_refused(read_args(&given, &copy), RAFTER_UNSUPPORTED_ARGUMENT, "newer library");
  }
}

static void an_impossible_struct_size_is_refused(void **state) {
  const size_t sizes[] = {0, sizeof(size_t), sizeof(first_args) + 1, 1 << 20, SIZE_MAX - 7};
  second_args copy;
  for (int i = 0; i < RF_COUNT(sizes); i++) {
    assert_refused(read_args(&(second_args){.struct_size = sizes[i]}, &copy),
                   RAFTER_INVALID_ARGUMENT, "args.struct_size is");
    assert_int_equal(copy.a, -1);
  }
  assert_refused(read_args(NULL, &copy), RAFTER_INVALID_ARGUMENT, "args is NULL");
}

#define ASSERT_ENDS_WITH(type, field)                                                              \
  assert_int_equal(offsetof(type, field) + sizeof(((type *)0)->field), sizeof(type))

/* Programs built against an earlier release depend on these. Tail padding would hold garbage
 * where a later release puts a field. */
static void public_structs_keep_their_layout(void **state) {
  assert_int_equal(sizeof(rafter_tensor), 128);
  assert_int_equal(offsetof(rafter_tensor, dtype), 16);
  assert_int_equal(offsetof(rafter_tensor, device), 24);
  assert_int_equal(offsetof(rafter_tensor, strides), 80);
  assert_int_equal(offsetof(rafter_quantization, input_scale), 272);
  assert_int_equal(offsetof(rafter_gemm_args, backend), 664);
  ASSERT_ENDS_WITH(rafter_quantization, input_scale);
  ASSERT_ENDS_WITH(rafter_gemm_args, group_ends);
  ASSERT_ENDS_WITH(rafter_quantize_args, backend);
  ASSERT_ENDS_WITH(rafter_dequantize_args, reserved);
  ASSERT_ENDS_WITH(rafter_convert_scales_args, backend);
}

static void a_message_can_quote_the_last_one(void **state) {
  rf_set_error("inner");
  rf_set_error("outer: %s", rafter_last_error());
  assert_string_equal(rafter_last_error(), "outer: inner");
}

static void a_long_message_is_cut(void **state) {
  rf_set_error("start %5000s", "end");
  assert_memory_equal(rafter_last_error(), "start ", 6);
  assert_in_range(strlen(rafter_last_error()), 256, 4096);
}

static void *fail_in_a_thread(void *started_empty) {
  *(bool *)started_empty = rafter_last_error()[0] == '\0';
  rf_set_error("theirs");
  return NULL;
}

static void each_thread_has_its_own_message(void **state) {
  rf_set_error("ours");
  bool started_empty = false;
  pthread_t thread;
  assert_int_equal(pthread_create(&thread, NULL, fail_in_a_thread, &started_empty), 0);
  assert_int_equal(pthread_join(thread, NULL), 0);
  assert_true(started_empty);
  assert_string_equal(rafter_last_error(), "ours");
}

static void every_status_has_its_own_name(void **state) {
  const int unknown = RAFTER_PEER_ERROR + 1;
  assert_string_equal(rafter_status_name(unknown), "unknown");
  for (int status = 0; status < unknown; status++)
    for (int other = status + 1; other <= unknown; other++)
      assert_string_not_equal(rafter_status_name(status), rafter_status_name(other));
}

static void the_version_is_the_headers(void **state) {
  char version[32];
  snprintf(version, sizeof version, "%d.%d.%d", RAFTER_VERSION_MAJOR, RAFTER_VERSION_MINOR,
           RAFTER_VERSION_PATCH);
  assert_string_equal(rafter_version(), version);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(an_older_struct_gets_defaults),
      cmocka_unit_test(a_newer_struct_is_read_if_its_new_fields_are_zero),
      cmocka_unit_test(an_impossible_struct_size_is_refused),
      cmocka_unit_test(public_structs_keep_their_layout),
      cmocka_unit_test(a_message_can_quote_the_last_one),
      cmocka_unit_test(a_long_message_is_cut),
      cmocka_unit_test(each_thread_has_its_own_message),
      cmocka_unit_test(every_status_has_its_own_name),
      cmocka_unit_test(the_version_is_the_headers),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
