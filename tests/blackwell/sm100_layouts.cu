#include <cute/tensor.hpp>
#include <cutlass/detail/sm100_blockscaled_layout.hpp>

#include "tests/blackwell/layouts.h"

int64_t cutlass_scale_offset(int batches, int rows, int depth, int batch, int row, int k) {
  return cutlass::detail::Sm1xxBlockScaledConfig<16>::tile_atom_to_shape_SFA(
      cute::make_shape(rows, rows, depth, batches))(row, k, batch);
}

void cutlass_read_shape(const int32_t numbers[3], int *m, int *n, int *k) {
  const auto &shape = *reinterpret_cast<const cute::Shape<int, int, int> *>(numbers);
  *m = cute::get<0>(shape);
  *n = cute::get<1>(shape);
  *k = cute::get<2>(shape);
}
