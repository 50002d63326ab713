// Moving a tile's tokens between the caller's tensors and its buffers. Padding is never read.
#pragma once

#include "gemm/gemm.h"
#include "ops/pool/kernel.h"

namespace sase::pool {
namespace {

template <class Item>
struct Items {
  const Item *first, *last;
  const Item* begin() const { return first; }
  const Item* end() const { return last; }
};

inline Items<Tile> tiles_of(const Work& work) { return {work.tiles, work.tiles + work.tile_count}; }

inline Items<Segment> segments_of(const Tile& tile) {
  return {tile.segments, tile.segments + tile.segment_count};
}

// A matrix of rows by a tile's tokens.
inline Matrix tile_rows(float* data) { return row_major(data, kRowStride); }

// Where token i is in a contiguous [batch, n].
inline Index row_of(const Call& call, const Tile& tile, Index i) {
  return tile.batch[i] * call.n + tile.position[i];
}

template <class Type>
SASE_INLINE const typename Type::Element* token_in(const Tokens& tensor, const Tile& tile,
                                                   Index i) {
  return static_cast<const typename Type::Element*>(tensor.data) +
         tile.batch[i] * tensor.batch_stride + tile.position[i] * tensor.token_stride;
}

// Rows of a tensor whose tokens are neighbours, into `to` [rows, tokens]. Lanes with no token get
// 0.
template <class Type>
SASE_INLINE void read_by_token(Matrix to, const Tile& tile, const Tokens& tensor, Range rows) {
  using Element = typename Type::Element;
  const Index stride = tensor.feature_stride;
  for (Index first = rows.begin; first < rows.end; first += kGroup) {  // a few rows at a time
    const Index height = min(kGroup, rows.end - first);
    for (Index j = 0; j < tile.lanes; j += kLanes) {
      const Index count = min(tile.count - j, kLanes);
      float* column = to.at(first - rows.begin, j);
      if (count > 0 && tile.contiguous[j / kGroup]) {
        const Element* from = token_in<Type>(tensor, tile, j) + first * stride;
        for (Index i = 0; i < height; ++i) {
          store(column + i * to.row_stride, read_lanes<Type>(from + i * stride, 1, count));
        }
        continue;
      }
      Element square[kGroup][kLanes] = {};
      for (Index k = 0; k < count; ++k) {
        const Element* from = token_in<Type>(tensor, tile, j + k) + first * stride;
        for (Index i = 0; i < height; ++i) square[i][k] = from[i * stride];
      }
      for (Index i = 0; i < height; ++i) {
        store(column + i * to.row_stride, read_lanes<Type>(square[i], 1, kLanes));
      }
    }
  }
}

// A contiguous [batch, r, n] has its hops where a channels-first tensor has its features.
inline void read_hops(Matrix to, const Call& call, const Tile& tile, TypedPointer tensor,
                      Range hops) {
  with_dtype(tensor.dtype, [&](auto type) {
    read_by_token<decltype(type)>(to, tile, {tensor.data, call.r * call.n, 1, call.n}, hops);
  });
}

inline void read_hops(Matrix to, const Call& call, const Tile& tile, const float* tensor,
                      Range hops) {
  read_hops(to, call, tile, {const_cast<float*>(tensor), kFloat32}, hops);
}

inline void write_hops(float* tensor, const Call& call, const Tile& tile, Range hops, Matrix from) {
  Index tokens[kTile];
  for (Index j = 0; j < tile.count; ++j)
    tokens[j] = tile.batch[j] * call.r * call.n + tile.position[j];
  for (Index i = hops.begin; i < hops.end; ++i) {
    float* row = tensor + i * call.n;
    for (Index j = 0; j < tile.count; j += kLanes) {
      const float* lanes = from.at(i - hops.begin, j);
      if (tile.contiguous[j / kGroup]) {
        write_lanes<Float32>(row + tokens[j], load(lanes), tile.count - j);
      } else {
        for (Index k = 0; k < min(tile.count - j, kLanes); ++k) row[tokens[j + k]] = lanes[k];
      }
    }
  }
}

// A strided [batch, n, width] into `rows` [tokens, width], with zero rows up to tile.lanes.
inline void read_rows(Matrix rows, const Tile& tile, const Tokens& tensor, Dtype dtype,
                      Index width) {
  with_dtype(dtype, [&](auto type) {
    using Type = decltype(type);
    for (Index i = 0; i < tile.count; ++i) {
      const auto* token = token_in<Type>(tensor, tile, i);
      if (tensor.feature_stride == 1) {
        pack_row<Type>(rows.from_row(i), token, width);
        continue;
      }
      for (Index j = 0; j < width; j += kLanes) {
        const auto* from = token + j * tensor.feature_stride;
        store(rows.at(i, j), read_lanes<Type>(from, tensor.feature_stride, width - j));
      }
    }
  });
  for (Index j = 0; j < width; j += kLanes) {
    for (Index i = tile.count; i < tile.lanes; ++i) store(rows.at(i, j), Vec{});
  }
}

// A tile's tokens in both layouts. Either may be filled through the other.
struct TileViews {
  Matrix rows, transposed;  // tokens by width, and width by tokens
  Index width;
  // If not null, the tokens stay where they lie: this has their addresses in the place of `rows`,
  // and `transposed` holds pairs of bfloat16.
  const std::uint16_t** in_place;

  TileViews(float* by_row, float* by_column, const std::uint16_t** addresses, Index features)
      : rows(panels(by_row, kTile)),
        transposed(panels(by_column, addresses ? ceil_div(features, 2) : features)),
        width(features),
        in_place(addresses) {}

  OperandB rows_from(Index token) const {
    return in_place ? OperandB(in_place + token) : OperandB(rows.from_row(token));
  }
  OperandB columns() const {
    return {transposed, in_place ? OperandB::kBFloat16Pairs : OperandB::kFloats};
  }

  void read(const Tile& tile, const Tokens& tensor, Dtype dtype, bool want_rows,
            bool want_transposed) const {
    if (in_place) {
      for (Index i = 0; i < tile.count; ++i) in_place[i] = token_in<BFloat16>(tensor, tile, i);
      if (want_transposed) transpose_tile(tile);
    } else if (channels_first(tensor)) {
      with_dtype(dtype, [&](auto type) {
        read_by_token<decltype(type)>(transposed, tile, tensor, {0, width});
      });
      if (want_rows) transpose_whole(rows, transposed, width, tile.lanes);
    } else {
      read_rows(rows, tile, tensor, dtype, width);
      if (want_transposed) transpose_tile(tile);
    }
  }

  void transpose_tile(const Tile& tile) const {
    in_place ? transpose_pairs(transposed, in_place, tile.count, width)
             : transpose(transposed, rows, tile.lanes, width);
  }

 private:
  // The columns that round `to` up to whole vectors must be finite, as they are multiplied too.
  static void transpose_whole(Matrix to, Matrix from, Index height, Index columns) {
    for (Index i = height; i < round_up(height, kLanes); ++i) {
      for (Index j = 0; j < columns; j += kLanes) store(from.at(i, j), Vec{});
    }
    transpose(to, from, height, columns);
  }
};

// Some columns of the tile's tokens into a contiguous [batch, n, width].
inline void write_tokens(void* tensor, const Call& call, Index width, const Tile& tile,
                         Range columns, Matrix from) {
  with_result_dtype(call.dtype, call.arithmetic, [&](auto type) {
    using Type = decltype(type);
    for (Index i = 0; i < tile.count; ++i) {
      auto* to = static_cast<typename Type::Element*>(tensor) + row_of(call, tile, i) * width;
      for (Index j = columns.begin; j < columns.end; j += kLanes) {
        write_lanes<Type>(to + j, load(from.at(i, j)), columns.end - j);
      }
    }
  });
}

// What a thread's next tile will read, for a product to fetch meanwhile.
class NextTile {
 public:
  Prefetch prefetch = {runs_, runs_};

  NextTile(const Call& call, const Tile* tile, bool backward) {
    if (!tile) return;
    const Index bytes = call.d * element_bytes(call.dtype);
    with_dtype(call.dtype, [&](auto type) {
      for (Index i = 0; call.in.h.feature_stride == 1 && i < tile->count; ++i) {
        add(token_in<decltype(type)>(call.in.h, *tile, i), bytes);
      }
    });
    if (backward && call.out.hidden) {
      add(call.out.hidden + tile->first * call.units, tile->lanes * call.units * sizeof(float));
    }
  }

 private:
  void add(const void* start, Index bytes) {
    const char* begin = static_cast<const char*>(start);
    if (prefetch.last == runs_ || prefetch.last[-1].end != begin) *prefetch.last++ = {begin, begin};
    prefetch.last[-1].end += bytes;
  }

  ByteRange runs_[kTile + 1];
};

}  // namespace
}  // namespace sase::pool
