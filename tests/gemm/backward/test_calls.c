/* The GEMM's backward pass. Small whole numbers make every sum exact, so each gradient has one
 * right value. */
#include "support/backends.h"

/* It points into itself. */
typedef struct call {
  rafter_gemm_args forward;
  rafter_gemm_backward_args args;
} call;

static rafter_tensor new_tensor(rafter_dtype dtype, int64_t matrices, int64_t rows,
                                int64_t columns) {
  const int64_t shape[] = {matrices, rows, columns};
  rafter_tensor tensor;
  assert_ok(
      rf_arena_tensor(rig.memory, "a tensor", dtype, 2 + !!matrices, shape + !matrices, &tensor));
  return tensor;
}

static rafter_tensor whole_numbers(int64_t matrices, int64_t rows, int64_t columns, uint64_t seed) {
  const rafter_tensor tensor = new_tensor(RAFTER_F16, matrices, rows, columns);
  const int64_t count = rf_element_count(&tensor);
  double *values = NULL;
  rf_random random = {.seed = seed};
  assert_ok(rf_arena_take(rig.host, "values", (size_t)count * sizeof *values, (void *)&values));
  for (int64_t i = 0; i < count; i++) values[i] = (double)rf_random_between(&random, -1, 1);
  set_values(&tensor, values);
  return tensor;
}

/* With `ends`, the `batch` matrices of b belong to groups. */
static void make_call(int64_t batch, int64_t m, int64_t n, int64_t k, const int32_t *ends,
                      call *c) {
  const int64_t token_matrices = ends ? 0 : batch;
  c->forward =
      (rafter_gemm_args){RAFTER_ARGS(rafter_gemm_args), .a = whole_numbers(token_matrices, m, k, 1),
                         .b = whole_numbers(batch, n, k, 2)};
  if (ends) {
    assert_ok(rf_arena_tensor(rig.memory, "ends", RAFTER_I32, 1, &batch, &c->forward.group_ends));
    set_integers(&c->forward.group_ends, ends);
  }
  c->args = (rafter_gemm_backward_args){RAFTER_ARGS(rafter_gemm_backward_args),
                                        .forward = &c->forward,
                                        .d_out = whole_numbers(token_matrices, m, n, 3),
                                        .d_a = new_tensor(RAFTER_F16, token_matrices, m, k),
                                        .d_b = new_tensor(RAFTER_F16, batch, n, k),
                                        .d_bias = new_matrix(RAFTER_F32, batch, n),
                                        .backend = rig.backend};
  assert_ok(rafter_gemm_backward_workspace_size(rig.context, &c->args, &c->args.workspace_size));
  assert_ok(rf_arena_take(rig.memory, "the workspace", c->args.workspace_size, &c->args.workspace));
}

typedef struct fetched {
  rafter_tensor a, b, d_out, d_a, d_b, d_bias;
  int64_t n, k;
} fetched;

/* Rows `first` to `end` - 1, counted through all of a's matrices, take matrix `index` of b. */
static void assert_part(const fetched *f, int64_t index, int64_t first, int64_t end) {
  const int64_t n = f->n, k = f->k;
  for (int64_t i = first * k; i < end * k; i++) {
    double sum = 0;
    for (int64_t j = 0; j < n; j++)
      sum += value_at(&f->d_out, i / k * n + j) * value_at(&f->b, (index * n + j) * k + i % k);
    assert_true(value_at(&f->d_a, i) == sum);
  }
  for (int64_t i = 0; i < n * k; i++) {
    double sum = 0, of_bias = 0;
    for (int64_t row = first; row < end; row++) {
      sum += value_at(&f->d_out, row * n + i / k) * value_at(&f->a, row * k + i % k);
      of_bias += value_at(&f->d_out, row * n + i / k);
    }
    assert_true(value_at(&f->d_b, index * n * k + i) == sum);
    assert_true(value_at(&f->d_bias, index * n + i / k) == of_bias);
  }
}

static void assert_gradients(int64_t batch, int64_t m, int64_t n, int64_t k, const int32_t *ends) {
  call c;
  make_call(batch, m, n, k, ends, &c);
  assert_ok(rafter_gemm_backward(rig.context, &c.args, NULL));
  const fetched f = {fetch(&c.forward.a),
                     fetch(&c.forward.b),
                     fetch(&c.args.d_out),
                     fetch(&c.args.d_a),
                     fetch(&c.args.d_b),
                     fetch(&c.args.d_bias),
                     n,
                     k};
  int64_t end = 0;
  for (int64_t index = 0; index < batch; index++) {
    const int64_t first = end;
    end = ends ? rf_max(first, rf_min(ends[index], m)) : first + m;
    assert_part(&f, index, first, end);
  }
  for (int64_t i = end * k; i < m * k; i++) assert_true(value_at(&f.d_a, i) == 0);
  assert_guards_intact();
}

static void batches_of_any_sizes_are_exact(void **state) {
  assert_gradients(1, 70, 40, 72, NULL);
  assert_gradients(3, 9, 13, 21, NULL);
  assert_gradients(2, 0, 8, 8, NULL);
  assert_gradients(2, 5, 0, 8, NULL);
}

static void rows_past_the_last_group_get_zeros(void **state) {
  assert_gradients(2, 256, 24, 40, (int32_t[]){64, 192});
  assert_gradients(2, 0, 24, 40, (int32_t[]){0, 0});
}

static void empty_groups_get_zeros(void **state) {
  assert_gradients(6, 3268, 8, 16, (int32_t[]){162, 162, 2739, 3185, 3185, 3268});
}

static void ends_are_clamped_for_any_sizes(void **state) {
  const int32_t ends[] = {1, -5, 66, 30, 1000};
  assert_gradients(5, 100, 13, 21, ends);
  if (rf_is_gpu(rig.device)) assert_gradients(5, 100, 328, 264, ends);
}

/* `change` is a statement on `c`. */
#define assert_change_refused(change, words)                                                       \
  do {                                                                                             \
    call c;                                                                                        \
    make_call(2, 4, 8, 16, NULL, &c);                                                              \
    change;                                                                                        \
    assert_refused(rafter_gemm_backward(rig.context, &c.args, NULL), RAFTER_INVALID_ARGUMENT,      \
                   words);                                                                         \
  } while (0)

static void bad_calls_are_refused(void **state) {
  assert_change_refused(c.args.forward = NULL, "forward is NULL");
  assert_change_refused(c.args.reserved = 1, "reserved is 1");
  assert_change_refused(c.args.d_out = c.forward.a, "d_out has shape [2, 4, 16]");
  assert_change_refused(c.args.d_a.dtype = RAFTER_BF16, "d_a has dtype bf16");
  assert_change_refused(c.args.d_a = c.forward.a, "overlaps a");
  assert_change_refused(c.args.d_b = c.forward.b, "overlaps b");
  assert_change_refused(c.args.d_bias.rank = 1, "d_bias has shape [2]");
  assert_change_refused(c.forward.a.data = NULL, "data is NULL");
}

static void without_d_b_the_input_need_not_be_kept(void **state) {
  call c;
  make_call(2, 4, 8, 16, NULL, &c);
  assert_ok(rafter_gemm_backward(rig.context, &c.args, NULL));
  const rafter_tensor with_input = fetch(&c.args.d_a);
  c.forward.a.data = NULL;
  c.args.d_b = (rafter_tensor){0};
  assert_ok(rf_poison(&c.args.d_a));
  assert_ok(rafter_gemm_backward(rig.context, &c.args, NULL));
  const rafter_tensor without = fetch(&c.args.d_a);
  assert_same_bits(&without, &with_input);
}

int main(void) {
  const struct CMUnitTest tests[] = {
      backend_test(batches_of_any_sizes_are_exact),
      backend_test(rows_past_the_last_group_get_zeros),
      backend_test(empty_groups_get_zeros),
      backend_test(ends_are_clamped_for_any_sizes),
      backend_test(bad_calls_are_refused),
      backend_test(without_d_b_the_input_need_not_be_kept),
  };
  return run_on_each_backend(RF_OP_MOE_BACKWARD, tests, RF_COUNT(tests));
}
