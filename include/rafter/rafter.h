/* Rafter: tensor-core operators behind a C ABI. This header includes all the others. */
#ifndef RAFTER_RAFTER_H
#define RAFTER_RAFTER_H

#include "rafter/attention.h"
#include "rafter/attention_backward.h"
#include "rafter/checkpoint.h"
#include "rafter/core.h"
#include "rafter/gemm.h"
#include "rafter/gemm_backward.h"
#include "rafter/moe.h"
#include "rafter/moe_backward.h"
#include "rafter/parallel.h"
#include "rafter/quantize.h"

#endif
