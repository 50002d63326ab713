// All that the sweep knows of matrix products: lay B out in panels, then multiply.
//
//   pack_row(b, from, width)              a row of any dtype into B
//   transpose(b, from, rows, columns)     a matrix into B, turned round
//   multiply(c, keep, a, b, extent)       C = keep C + A B, with A read where it lies
//
// For twice the rate, at TF32's accuracy, give `multiply` both operands as integers too:
//
//   set_balance(balance, .., norms)       from one operand's column_norms or row_norms
//   round_rows, round_columns             that one times the inverses, the other times the norms
//   transpose_unrounded(b, from, ..)      if B was rounded from a Transposed: the floats that
//                                         `multiply` still reads
#pragma once

#include "products/multiply.h"
#include "products/multiply_rounded.h"
#include "products/pack.h"
#include "products/round.h"
