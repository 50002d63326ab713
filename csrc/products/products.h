// All that the sweep knows of matrix products: lay B out in panels, then multiply.
//
//   pack_row(b, from, width)              a row of any dtype into B
//   transpose(b, from, rows, columns)     a matrix into B, turned round
//   multiply(c, keep, a, b, extent)       C = keep C + A B, with A read where it lies
#pragma once

#include "products/multiply.h"
#include "products/pack.h"
