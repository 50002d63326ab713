// C = epilogue(beta C + A B), on one thread, for any operation. This is the header to include.
//
//   gemm(c, beta, a, b, size, {arithmetic, scratch, prefetch, int16}, epilogue)
//
// A is [m, k]. B [k, n] and C [m, n] have their columns along the vector lanes, either in place
// (`row_major`) or packed (`panels`). C is float32, as are all sums. See epilogue.h for epilogues.
//
// An operand is read in place if it has the arithmetic's dtype. In bfloat16, A must also have
// aligned, contiguous rows of even length, and B must be packed. Any other operand is converted a
// block at a time. Weights can thus be A as they are, or B, packed once for many products:
//
//   pack_b_rows, pack_b_columns           from any dtype; `packed_b` is then the operand
//
// With `summed_in_order(size)`, a row of C has the same bits whichever rows it is computed with.
//
// Preconditions, which are checked:
//
//   - k > 0. first_column is a multiple of kLanes, and at most n. C's rows do not overlap.
//   - An operand that is converted needs `scratch`, and such an A has a stride of 1.
//   - A B that is packed for bfloat16 is multiplied in bfloat16.
//   - With int16, A and B are float32, and beta is kOverwrite or kAccumulate.
//
// And which are not: C overlaps neither operand, and a B of floats is read in whole vectors, so its
// rows go on to a multiple of kLanes, with any values. Nothing else is read or written.
//
// For twice float32's rate at TF32's accuracy, `int16` has both operands once more, quantised:
//
//   set_equilibration(to, .., norms)      from one operand's column_norms or row_norms
//   quantize_rows, quantize_columns       that one times the inverses, the other times the norms
//   transpose_unquantized(b, from, ..)    if B was quantised from a Transposed: the floats that
//                                         `gemm` still reads
//
// prepared.h does the packing and the quantising for a B that serves many products, and few_rows.h
// multiplies by one that serves too few rows of A to repay either.
#pragma once

#include "gemm/column_sums.h"
#include "gemm/few_rows.h"
#include "gemm/prepared.h"
#include "gemm/transpose.h"
