// Moving a tile's tokens between the caller's tensors and its buffers. Padding is never used: a row
// that is read in place may end with some of it, in lanes that are dropped.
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

// Whether no padding lies between a tile's tokens.
inline bool is_gapless(const Call& call, const Tile& tile) {
  return row_of(call, tile, tile.count - 1) - row_of(call, tile, 0) == tile.count - 1;
}

template <class Type>
SASE_INLINE const typename Type::Element* token_in(const Tokens& tensor, const Tile& tile,
                                                   Index i) {
  return static_cast<const typename Type::Element*>(tensor.data) +
         tile.batch[i] * tensor.batch_stride + tile.position[i] * tensor.token_stride;
}

// Calls body(type) with the type that reads h, the values and the gate's projection.
template <class Body>
SASE_INLINE void with_token_type(const Call& call, Body body) {
  if (!casts_tokens(call)) return with_dtype(call.dtype, body);
  call.dtype == kBFloat16 ? body(CastTo<BFloat16>{}) : body(CastTo<Float16>{});
}

// Whether a tile's tokens are all `token_stride` apart in a tensor.
inline bool is_evenly_spaced(const Call& call, const Tile& tile, const Tokens& tensor) {
  const bool rows_follow = tile.batch[tile.count - 1] == tile.batch[0] ||
                           tensor.batch_stride == call.n * tensor.token_stride;
  return rows_follow && is_gapless(call, tile);
}

// One vector of a tile's tokens, in a tensor whose tokens are neighbours. Lanes with no token get
// 0.
template <class Type>
class TokenVector {
  using Element = typename Type::Element;

 public:
  void find_runs(const Tile& tile, const Tokens& tensor, Index first) {
    const Index count = min(tile.count - first, kLanes);
    runs_ = 0;
    ahead_ = 2 * kGroup * tensor.feature_stride;
    for (Index lane = 0, end; lane < count; lane = end) {
      const Element* start = token_in<Type>(tensor, tile, first + lane);
      end = tile.contiguous[first / kGroup] ? count : lane + 1;
      while (end < count && token_in<Type>(tensor, tile, first + end) == start + end - lane) ++end;
      starts_[runs_] = start;
      lanes_[runs_++] = {lane, end};
    }
  }

  // `offset` elements from the first feature.
  SASE_INLINE Vec read(Index offset) const {
    if (runs_ == 1) {
      __builtin_prefetch(starts_[0] + offset + ahead_);
      return read_lanes<Type>(starts_[0] + offset, 1, lanes_[0].end);
    }
    typename Type::Packed packed = {};
    for (Index i = 0; i < runs_; ++i) {
      __builtin_prefetch(starts_[i] + offset + ahead_);
      load_into(packed, lanes_[i], starts_[i] + offset);
    }
    return Type::widen(packed);
  }

 private:
  Index runs_;   // of tokens that follow each other in memory
  Index ahead_;  // to the feature that is fetched meanwhile
  const Element* starts_[kLanes];
  Range lanes_[kLanes];
};

// Fills `rows` of `to` [rows, tokens] with value(a TokenVector, row), a few rows at a time.
template <class Type, class Value>
SASE_INLINE void fill_by_token(Matrix to, const Tile& tile, const Tokens& tensor, Index rows,
                               Value value) {
  TokenVector<Type> vectors[kTile / kLanes];
  for (Index j = 0; j < tile.lanes; j += kLanes) vectors[j / kLanes].find_runs(tile, tensor, j);
  for (Index first = 0; first < rows; first += kGroup) {
    const Index end = min(first + kGroup, rows);
    for (Index j = 0; j < tile.lanes; j += kLanes) {
      float* column = to.at(0, j);
      const TokenVector<Type>& tokens = vectors[j / kLanes];
      for (Index i = first; i < end; ++i) store(column + i * to.row_stride, value(tokens, i));
    }
  }
}

// Some features of a tensor whose tokens are neighbours, into `to` [features, tokens].
template <class Type>
SASE_INLINE void read_by_token(Matrix to, const Tile& tile, const Tokens& tensor, Range features) {
  const Index stride = tensor.feature_stride;
  fill_by_token<Type>(to, tile, tensor, size(features),
                      [=](const auto& tokens, Index i)
                          SASE_INLINED { return tokens.read((features.begin + i) * stride); });
}

// All `width` of them, as pairs of bfloat16.
template <class Type>
void read_pairs_by_token(Matrix to, const Tile& tile, const Tokens& tensor, Index width) {
  const Index stride = tensor.feature_stride;
  fill_by_token<Type>(
      to, tile, tensor, ceil_div(width, 2), [=](const auto& tokens, Index i) SASE_INLINED {
        const Vec odd = 2 * i + 1 < width ? tokens.read((2 * i + 1) * stride) : Vec{};
        return (Vec)((Bits)tokens.read(2 * i * stride) >> 16 | (Bits)odd);
      });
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
        __builtin_prefetch(row + tokens[j] + kTile, 1, 2);  // for the next tile
        write_lanes<Float32>(row + tokens[j], load(lanes), tile.count - j);
      } else {
        for (Index k = 0; k < min(tile.count - j, kLanes); ++k) row[tokens[j + k]] = lanes[k];
      }
    }
  }
}

// A strided [batch, n, width] into `rows` [tokens, width], with zero rows up to tile.lanes.
inline void read_rows(Matrix rows, const Call& call, const Tile& tile, const Tokens& tensor,
                      Index width) {
  with_token_type(call, [&](auto type) {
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

// The rows of a float32 tensor into `rows`, as pairs of bfloat16.
template <class Packing>
void cast_rows(Matrix rows, const Tile& tile, const Tokens& tensor, Index width) {
  for (Index i = 0; i < tile.count; ++i) {
    const float* token = token_in<Float32>(tensor, tile, i);
    float* words = rows.at(i, 0);
    for (Index j = 0; j < width; j += 2 * kLanes, words += kLanes) {
      store(words, Packing::pack_k_major(Float32{}, token + j, width - j));
    }
  }
}

// A tile's rows of a tensor, if products are to read them in place. They must follow each other,
// and the last one's last vector must end within the tensor.
inline const float* rows_in_place(const Call& call, const Tile& tile, const Tokens& tensor,
                                  Index width) {
  if (call.packs_tokens || call.dtype != kFloat32) return nullptr;
  if (tensor.feature_stride != 1 || tensor.token_stride != width) return nullptr;
  // Rows a multiple of 2 KiB apart fall into few cache sets, which slows a narrow register tile.
  if (kLanes < kMaxLanes && width % 512 == 0) return nullptr;
  if (!is_evenly_spaced(call, tile, tensor)) return nullptr;
  const float* last = token_in<Float32>(tensor, tile, tile.count - 1);
  const float* end = static_cast<const float*>(tensor.data) +
                     (call.batch - 1) * tensor.batch_stride + call.n * width;
  return round_up(width, kLanes) <= end - last ? token_in<Float32>(tensor, tile, 0) : nullptr;
}

// A tile's tokens in both layouts. Either may be filled through the other.
struct TileViews {
  Matrix rows, transposed;  // tokens by width, and width by tokens
  Index width;
  // If not null, the tokens stay in bfloat16: this has the address of each one's features, and
  // `transposed` holds pairs.
  const std::uint16_t** addresses;
  bool in_place;  // whether `rows` is the caller's tensor, which must not be written

  TileViews(float* by_row, float* by_column, const std::uint16_t** of_rows, Index features,
            const float* given)
      : rows(given ? row_major(const_cast<float*>(given), features) : panels(by_row, kTile)),
        transposed(panels(by_column, of_rows ? ceil_div(features, 2) : features)),
        width(features),
        addresses(of_rows),
        in_place(given) {}

  Matrix rows_to_write() const {
    SASE_CHECK(!in_place);
    return rows;
  }
  OperandB rows_from(Index token) const {
    return addresses ? OperandB(addresses + token) : OperandB(rows.from_row(token));
  }
  OperandB columns() const {
    return {transposed, addresses ? OperandB::kBFloat16Pairs : OperandB::kFloats};
  }

  void read(const Call& call, const Tile& tile, const Tokens& tensor, bool want_rows,
            bool want_transposed) const {
    if (addresses) {
      read_as_bfloat16(call, tile, tensor, want_rows, want_transposed);
    } else if (channels_first(tensor)) {
      with_token_type(call, [&](auto type) {
        read_by_token<decltype(type)>(transposed, tile, tensor, {0, width});
      });
      if (want_rows) transpose_whole(rows_to_write(), transposed, width, tile.lanes);
    } else {
      if (!in_place) read_rows(rows, call, tile, tensor, width);
      if (want_transposed) transpose_tile(tile);
    }
  }

  void transpose_tile(const Tile& tile) const {
    if (addresses) {
      const auto token = [from = addresses](Index i) -> const void* { return from[i]; };
      pack_b_columns(kBFloat16Dot, transposed, kBFloat16, token, width, tile.count);
    } else if (in_place) {
      const auto token = [from = rows](Index i) -> const void* { return from.at(i, 0); };
      pack_b_columns(kFloat32Fma, transposed, kFloat32, token, width, tile.count);
    } else {
      transpose(transposed, rows, tile.lanes, width);
    }
  }

 private:
  void read_as_bfloat16(const Call& call, const Tile& tile, const Tokens& tensor, bool want_rows,
                        bool want_transposed) const {
    const Index words = ceil_div(width, 2);
    const Matrix copy = row_major(rows.data, padded_stride(words));
    const bool casts = casts_tokens(call), by_token = channels_first(tensor);
    if (by_token) {
      casts ? read_pairs_by_token<CastTo<BFloat16>>(transposed, tile, tensor, width)
            : read_pairs_by_token<BFloat16>(transposed, tile, tensor, width);
      if (want_rows) transpose_whole(copy, transposed, words, tile.lanes);
    } else if (casts) {
      call.arithmetic == kBFloat16Dot
          ? cast_rows<BFloat16Packing<BFloat16Instructions>>(copy, tile, tensor, width)
          : cast_rows<BFloat16Packing<BFloat16Model>>(copy, tile, tensor, width);
    }
    for (Index i = 0; i < tile.count; ++i) {
      addresses[i] = by_token || casts ? reinterpret_cast<const std::uint16_t*>(copy.at(i, 0))
                                       : token_in<BFloat16>(tensor, tile, i);
    }
    if (want_transposed && !by_token) transpose_tile(tile);
  }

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
struct NextTile : PrefetchList<kTile + 1> {
  NextTile(const Call& call, const Tile* tile, bool backward) {
    if (!tile) return;
    const Index bytes = call.d * element_bytes(call.input_dtype);
    with_dtype(call.input_dtype, [&](auto type) {
      for (Index i = 0; call.in.h.feature_stride == 1 && i < tile->count; ++i) {
        add(token_in<decltype(type)>(call.in.h, *tile, i), bytes);
      }
    });
    if (backward && call.out.hidden) {
      const TypedPointer saved = call.out.hidden + tile->first * saved_per_token(call);
      add(saved.data, tile->lanes * saved_per_token(call) * element_bytes(saved.dtype));
    }
  }
};

}  // namespace
}  // namespace sase::pool
