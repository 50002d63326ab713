// C = epilogue(beta C + A B), on one thread, for any operation. This is the header to include.
//
//   gemm(c, beta, a, b, size, {arithmetic, scratch, prefetch}, epilogue)
//
// A is [m, k], with any strides. B [k, n] and C [m, n] have their columns along the vector lanes,
// either in place (`row_major`) or packed (`panels`). C is float32, as are all sums. An operand
// that is in the arithmetic's dtype is read as it is, and any other is converted a block at a time.
// Weights can thus be A, at no cost, or B, packed once for many products:
//
//   pack_b_rows(arithmetic, b, row, ..)   rows of any dtype into B
//   transpose(b, from, rows, columns)     a matrix of floats into B, transposed
//   transpose_pairs(b, columns, ..)       the same for bfloat16
//
// blocking.h has the preconditions, and epilogue.h says what an epilogue is.
//
// For twice the rate, at TF32's accuracy, give `gemm` both operands as int16 too:
//
//   set_equilibration(to, .., norms)      from one operand's column_norms or row_norms
//   quantize_rows, quantize_columns       that one times the inverses, the other times the norms
//   transpose_unquantized(b, from, ..)    if B was quantised from a Transposed: the floats that
//                                         `gemm` still reads
#pragma once

#include "gemm/int16/multiply.h"
#include "gemm/int16/quantize.h"
#include "gemm/multiply.h"
#include "gemm/pack.h"
