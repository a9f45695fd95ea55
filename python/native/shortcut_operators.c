/* Each operator's shortcut. It gives the extension's function what the Python function would. */
#include <float.h>
#include <math.h>
#include <string.h>

#include "functions.h"
#include "pytorch.h"
#include "shortcut.h"

/* Takes over a new reference, or NULL, until the call ends. */
static PyObject *keep(rf_made *made, PyObject *object) {
  if (object) made->objects[made->count++] = object;
  return object;
}

/* NULL if any item is, so that a refusal passes through it. */
static PyObject *pack(rf_made *made, PyObject *const *items, size_t count) {
  for (size_t i = 0; i < count; i++)
    if (!items[i]) return NULL;
  PyObject *tuple = keep(made, PyTuple_New((Py_ssize_t)count));
  for (size_t i = 0; tuple && i < count; i++)
    (void)PyTuple_SetItem(tuple, (Py_ssize_t)i, Py_NewRef(items[i]));
  return tuple;
}

#define PACK(made, ...)                                                                            \
  pack((made), (PyObject *[]){__VA_ARGS__},                                                        \
       sizeof((PyObject *[]){__VA_ARGS__}) / sizeof(PyObject *))

static PyObject *integer(long value, rf_made *made) { return keep(made, PyLong_FromLong(value)); }

static bool run(PyCFunction function, PyObject *arguments, rf_made *made) {
  return arguments && keep(made, function(NULL, arguments));
}

static bool is_flag(const PyObject *object) { return object == Py_True || object == Py_False; }

static PyObject *or_zero(PyObject *object, rf_made *made) {
  return object == Py_None ? integer(0, made) : object;
}

static PyObject *enumerator(PyObject *names, PyObject *name) {
  return PyUnicode_CheckExact(name) ? PyDict_GetItem(names, name) : NULL;
}

/* A tensor as it is, or a QuantizedTensor's parts. */
static PyObject *operand(PyObject *object, rf_made *made) {
  if ((PyObject *)Py_TYPE(object) == rf_torch.quantized)
    return keep(made, PyObject_GetAttr(object, rf_torch.names.operand));
  return rf_is_plain_tensor(object) ? object : NULL;
}

static PyObject *values_of(PyObject *parts) {
  return PyTuple_CheckExact(parts) ? PyTuple_GetItem(parts, 0) : parts;
}

static bool is_fp8(PyObject *parts) {
  return PyTuple_CheckExact(parts) && PyLong_AsLong(PyTuple_GetItem(parts, 3)) == RAFTER_FP8;
}

static PyObject *new_tensor(const rf_strided *layout, PyObject *dtype, rf_made *made) {
  const bool is_dtype = dtype && Py_TYPE(dtype) == Py_TYPE(rf_torch.float32);
  return is_dtype ? keep(made, rf_new_tensor(layout, dtype)) : NULL;
}

/* `out`, or a new tensor. `layout` is that of `like` with the result's shape. */
static PyObject *result_for(const rf_arguments *given, PyObject *like, const rf_strided *layout,
                            rf_made *made) {
  if (given->out == Py_None) {
    PyObject *dtype = given->out_dtype;
    if (dtype == Py_None && rafter_dtype_bits(layout->dtype) == 8) dtype = rf_torch.bfloat16;
    if (dtype == Py_None) dtype = keep(made, PyObject_GetAttr(like, rf_torch.names.dtype));
    return new_tensor(layout, dtype, made);
  }
  rf_strided out;
  const bool fits = given->out_dtype == Py_None && rf_read_plain_tensor(given->out, &out) &&
                    out.rank == layout->rank &&
                    memcmp(out.shape, layout->shape, (size_t)out.rank * sizeof(int64_t)) == 0;
  return fits ? given->out : NULL;
}

static bool is_text(PyObject *object, const char *text) {
  return PyUnicode_CheckExact(object) && PyUnicode_CompareWithASCIIString(object, text) == 0;
}

/* The (codes, scales, global_scale) of FP8 with a scale for each row. */
static void new_fp8_parts(rf_strided x, PyObject *parts[3], rf_made *made) {
  parts[0] = new_tensor(&x, rf_torch.e4m3, made);
  parts[1] = Py_None;
  x.rank--;
  parts[2] = new_tensor(&x, rf_torch.float32, made);
}

static void new_fp4_parts(rf_strided x, rafter_format format, PyObject *parts[3], rf_made *made) {
  const bool nvfp4 = format == RAFTER_NVFP4;
  const int64_t columns = x.shape[x.rank - 1];
  if (columns % rafter_format_block(format)) return;
  x.shape[x.rank - 1] = columns / 2;
  parts[0] = new_tensor(&x, rf_torch.uint8, made);
  x.shape[x.rank - 1] = columns / rafter_format_block(format);
  parts[1] = new_tensor(&x, nvfp4 ? rf_torch.e4m3 : rf_torch.e8m0, made);
  x.rank = x.rank > 2 ? x.rank - 1 : 0; /* One for each matrix. */
  if (x.rank > 0) x.shape[x.rank - 1] = 1;
  parts[2] = nvfp4 ? new_tensor(&x, rf_torch.float32, made) : keep(made, PyFloat_FromDouble(1));
}

/* The argument x, whose layout is `x`, as a QuantizedTensor's parts. */
static PyObject *quantized(const rf_arguments *given, const rf_strided *x, rafter_format format,
                           rf_made *made) {
  PyObject *parts[3] = {NULL};
  if (format == RAFTER_FP8)
    new_fp8_parts(*x, parts, made);
  else
    new_fp4_parts(*x, format, parts, made);
  PyObject *out = PACK(made, parts[0], parts[1], parts[2], integer(format, made),
                       integer(RAFTER_SCALES_ROW_MAJOR, made));
  PyObject *computes_global_scale = format == RAFTER_MXFP4 ? Py_False : Py_True;
  PyObject *arguments = PACK(made, given->x, out, given->backend, computes_global_scale);
  return run(rf_py_quantize, arguments, made) ? out : NULL;
}

/* Fills a QuantizedTensor's slots, as its method _hold does. */
static PyObject *assemble(PyObject *shape, PyObject *parts, PyObject *format, rf_made *made) {
  PyObject *const slots[][2] = {{rf_torch.names.shape, shape},
                                {rf_torch.names.operand, parts},
                                {rf_torch.names.format, format},
                                {rf_torch.names.scale_layout, rf_torch.names.row_major},
                                {rf_torch.names.input_scale, Py_None}};
  PyObject *tensor = keep(made, PyType_GenericAlloc((PyTypeObject *)rf_torch.quantized, 0));
  for (size_t i = 0; tensor && i < sizeof slots / sizeof slots[0]; i++)
    if (PyObject_SetAttr(tensor, slots[i][0], slots[i][1]) != 0) return NULL;
  return tensor;
}

PyObject *rf_quantize_shortcut(const rf_arguments *given, rf_made *made) {
  rafter_format format = RAFTER_FP8;
  if (is_text(given->format, "nvfp4")) format = RAFTER_NVFP4;
  if (is_text(given->format, "mxfp4")) format = RAFTER_MXFP4;
  const bool by_row = is_text(given->format, "fp8") &&
                      (given->granularity == Py_None || is_text(given->granularity, "row"));
  rf_strided x;
  if (!(format == RAFTER_FP8 ? by_row : given->granularity == Py_None) ||
      given->global_scale != Py_None || given->scale_layout != Py_None || given->out != Py_None ||
      !rf_read_plain_tensor(given->x, &x) || x.rank < 1)
    return NULL;

  PyObject *parts = quantized(given, &x, format, made);
  if (!parts) return NULL;
  PyObject *shape = keep(made, rf_tuple_of(x.shape, x.rank));
  return shape ? assemble(shape, parts, given->format, made) : NULL;
}

PyObject *rf_dequantize_shortcut(const rf_arguments *given, rf_made *made) {
  PyObject *parts = operand(given->self, made);
  rf_strided values;
  if (!parts || parts == given->self || given->out != Py_None ||
      !rf_read_plain_tensor(values_of(parts), &values))
    return NULL;
  if (!is_fp8(parts)) values.shape[values.rank - 1] *= 2;
  PyObject *out =
      new_tensor(&values, given->dtype == Py_None ? rf_torch.float32 : given->dtype, made);
  return run(rf_py_dequantize, PACK(made, parts, out, given->backend), made) ? out : NULL;
}

PyObject *rf_linear_shortcut(const rf_arguments *given, rf_made *made) {
  PyObject *x = operand(given->x, made);
  PyObject *w = operand(given->w, made);
  rf_strided rows;
  rf_strided weight;
  if (!x || !w || !rf_read_plain_tensor(values_of(x), &rows) ||
      !rf_read_plain_tensor(values_of(w), &weight))
    return NULL;
  const bool grouped = given->group_ends != Py_None;
  const bool usual_ranks =
      grouped ? rows.rank == 2 && weight.rank == 3 : rows.rank > 0 && weight.rank == 2;
  if (!usual_ranks || !(given->scale == Py_None || PyFloat_Check(given->scale))) return NULL;

  rf_strided result = rows;
  result.shape[rows.rank - 1] = weight.shape[weight.rank - 2];
  PyObject *out = result_for(given, values_of(x), &result, made);
  const bool quantizes_x = is_fp8(w) && rafter_dtype_bits(rows.dtype) > 8;
  if (quantizes_x &&
      (PyTuple_GetItem(w, 1) != Py_None || rf_strided_count(&rows, 0, rows.rank) == 0))
    return NULL;
  PyObject *arguments = PACK(made, x, w, out, given->scale, given->bias, given->group_ends,
                             given->backend, quantizes_x ? Py_True : Py_False);
  return run(rf_py_gemm, arguments, made) ? out : NULL;
}

/* Sets `flag` and `*size` unless the side is -1. */
static bool read_side(PyObject *side, unsigned flag, unsigned *flags, int *size) {
  int overflow = 0;
  const long keys = PyLong_CheckExact(side) ? PyLong_AsLongAndOverflow(side, &overflow) : -2;
  if (overflow || keys < -1 || keys > INT32_MAX) return false;
  *flags |= keys >= 0 ? flag : 0;
  *size = keys >= 0 ? (int)keys : 0;
  return true;
}

static bool read_flags(const rf_arguments *given, unsigned *flags, int sides[2]) {
  PyObject *window = given->window;
  *flags = (given->causal == Py_True ? RAFTER_ATTENTION_CAUSAL : 0U) |
           (given->top_left == Py_True ? RAFTER_ATTENTION_TOP_LEFT : 0U) |
           (given->scale != Py_None ? RAFTER_ATTENTION_SCALE : 0U);
  return is_flag(given->causal) && is_flag(given->top_left) && is_flag(given->return_lse) &&
         PyTuple_CheckExact(window) && PyTuple_Size(window) == 2 &&
         read_side(PyTuple_GetItem(window, 0), RAFTER_ATTENTION_WINDOW_LEFT, flags, &sides[0]) &&
         read_side(PyTuple_GetItem(window, 1), RAFTER_ATTENTION_WINDOW_RIGHT, flags, &sides[1]);
}

/* [..., heads, length] for queries [..., length, heads, dim]. */
static PyObject *new_lse(rf_strided queries, rf_made *made) {
  int64_t *last_two = &queries.shape[--queries.rank - 2];
  const int64_t length = last_two[0];
  last_two[0] = last_two[1];
  last_two[1] = length;
  return new_tensor(&queries, rf_torch.float32, made);
}

PyObject *rf_attention_shortcut(const rf_arguments *given, rf_made *made) {
  rf_strided q;
  rf_strided v;
  unsigned flags = 0;
  int sides[2];
  if (!rf_read_plain_tensor(given->q, &q) || !rf_read_plain_tensor(given->v, &v) || q.rank < 3 ||
      v.rank < 3 || !read_flags(given, &flags, sides))
    return NULL;

  q.shape[q.rank - 1] = v.shape[v.rank - 1];
  PyObject *out = result_for(given, given->q, &q, made);
  PyObject *lse = given->return_lse == Py_True ? new_lse(q, made) : Py_None;
  PyObject *tensors = PACK(made, given->q, given->k, given->v, out, lse, given->sinks,
                           given->cu_seqlens_q, given->cu_seqlens_k, given->kv_lens,
                           given->page_table, given->q_descale, given->k_descale, given->v_descale);
  PyObject *arguments =
      PACK(made, tensors, integer(flags, made), or_zero(given->scale, made), given->softcap,
           integer(sides[0], made), integer(sides[1], made), or_zero(given->max_seqlen_q, made),
           or_zero(given->max_seqlen_k, made), given->splits, given->backend);
  if (!run(rf_py_attention, arguments, made)) return NULL;
  return lse == Py_None ? out : PACK(made, out, lse);
}

/* The C API reads a top_k or a routed_scale of 0 as its default. */
static PyObject *routing_of(const rf_arguments *given, rf_made *made) {
  int overflow = 0;
  if (!PyLong_CheckExact(given->top_k) || PyLong_AsLongAndOverflow(given->top_k, &overflow) < 1 ||
      !PyFloat_Check(given->routed_scale) || fabs(PyFloat_AsDouble(given->routed_scale)) < FLT_MIN)
    return NULL;
  return PACK(made, given->selection_bias, given->expert_scales, given->top_k,
              enumerator(rf_py_scores, given->score), given->renormalize, given->groups,
              given->top_groups, given->routed_scale);
}

static PyObject *new_choices(const rf_arguments *given, rf_strided tokens, PyObject *dtype,
                             rf_made *made) {
  tokens.shape[tokens.rank - 1] = PyLong_AsLong(given->top_k);
  return new_tensor(&tokens, dtype, made);
}

PyObject *rf_route_shortcut(const rf_arguments *given, rf_made *made) {
  rf_strided logits;
  if (given->out != Py_None || !rf_read_plain_tensor(given->logits, &logits) || logits.rank < 1)
    return NULL;
  PyObject *routing = routing_of(given, made);
  if (!routing) return NULL;
  PyObject *ids = new_choices(given, logits, rf_torch.int64, made);
  PyObject *weights = new_choices(given, logits, rf_torch.float32, made);
  PyObject *arguments = PACK(made, given->logits, routing, ids, weights, given->backend);
  return run(rf_py_route, arguments, made) ? PACK(made, ids, weights) : NULL;
}

/* The C API sees flattened tokens, so it cannot tell [2, 3, k] from [3, 2, k]. */
static bool has_tokens_of(PyObject *object, const rf_strided *x) {
  rf_strided array;
  return object == Py_None || x->rank <= 2 ||
         (rf_read_plain_tensor(object, &array) && array.rank == x->rank &&
          memcmp(array.shape, x->shape, (size_t)(x->rank - 1) * sizeof(int64_t)) == 0);
}

static PyObject *weights_of(const rf_arguments *given, PyObject *const parts[4], rf_made *made) {
  return PACK(made, operand(parts[0], made), operand(parts[1], made), parts[2], parts[3],
              enumerator(rf_py_activations, given->activation), given->interleaved);
}

/* Its second item is the result. */
static PyObject *layer_of(const rf_arguments *given, rf_strided *x, rf_made *made) {
  if (!rf_read_plain_tensor(given->x, x) || x->rank < 1 || !is_flag(given->weight_on_input) ||
      !has_tokens_of(given->ids, x) || !has_tokens_of(given->weights, x) ||
      !has_tokens_of(given->router_input, x))
    return NULL;
  PyObject *const routed[] = {given->gate_up, given->down, given->gate_up_bias, given->down_bias};
  PyObject *const shared[] = {given->shared_gate_up, given->shared_down, given->shared_gate_up_bias,
                              given->shared_down_bias};
  const bool shares =
      shared[0] != Py_None || shared[1] != Py_None || shared[2] != Py_None || shared[3] != Py_None;
  return PACK(made, given->x, result_for(given, given->x, x, made), weights_of(given, routed, made),
              shares ? weights_of(given, shared, made) : Py_None, given->shared_gate,
              integer(given->weight_on_input == Py_True ? RAFTER_MOE_WEIGHT_ON_INPUT : 0, made),
              given->backend);
}

PyObject *rf_experts_shortcut(const rf_arguments *given, rf_made *made) {
  rf_strided x;
  PyObject *layer = layer_of(given, &x, made);
  PyObject *arguments = PACK(made, layer, given->ids, given->weights);
  return run(rf_py_experts, arguments, made) ? PyTuple_GetItem(layer, 1) : NULL;
}

PyObject *rf_moe_shortcut(const rf_arguments *given, rf_made *made) {
  rf_strided x;
  PyObject *layer = layer_of(given, &x, made);
  PyObject *routing = layer && is_flag(given->return_routing) ? routing_of(given, made) : NULL;
  if (!routing) return NULL;
  const bool returns_routing = given->return_routing == Py_True;
  PyObject *ids = returns_routing ? new_choices(given, x, rf_torch.int64, made) : Py_None;
  PyObject *weights = returns_routing ? new_choices(given, x, rf_torch.float32, made) : Py_None;
  PyObject *arguments = PACK(made, layer, given->router, given->router_bias, given->router_input,
                             routing, ids, weights);
  if (!run(rf_py_moe, arguments, made)) return NULL;
  PyObject *out = PyTuple_GetItem(layer, 1);
  return returns_routing ? PACK(made, out, ids, weights) : out;
}
