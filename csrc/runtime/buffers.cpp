#include "runtime/buffers.h"

#include <algorithm>

namespace sase {
namespace {

// Room for a tile of tokens by `width`, either way round and in any layout.
Index room(Index width, bool used) { return used ? (width + kPanelMultiple) * kRowStride : 0; }

Index rounded_room(const Call& call, Index lines, Index depth, bool used) {
  return used && call.product.kind != kFloat32Product ? rounded_floats(lines, depth) : 0;
}

template <class Take>
void token_buffers(TileBuffers& b, const Call& call, bool backward, Take take) {
  const bool own_values = call.in.values.data || call.input_drop;
  const bool projects = !(backward && call.out.hidden);
  const bool values_turned = channels_first(call.in.values.data ? call.in.values : call.in.h);
  b.x = take(room(call.d, true));
  b.xt = take(room(call.d, projects || !own_values || channels_first(call.in.h)));
  b.gt = take(room(call.da, projects && call.in.gate.data));
  b.v = take(room(call.dv, own_values));
  b.vt = take(room(call.dv, own_values && (backward || values_turned)));
  b.rounded_xt = take(rounded_room(call, kTile, call.d, projects));
}

template <class Take>
TileBuffers tile_buffers(const Call& call, bool backward, Take take) {
  const bool token_gradients = call.grad.h || call.grad.values || call.grad.gate;
  TileBuffers b;
  token_buffers(b, call, backward, take);
  b.u = take(room(call.units, true));
  b.t = take(room(call.da, call.gated || call.hidden_drop));
  b.tt = take(room(call.da, call.grad.w2));
  b.s = take(room(call.r, backward));
  b.a = take(room(call.r, backward));
  b.dz = take(room(call.units, backward));
  b.dx = take(room(std::max(call.d, call.dv), token_gradients));
  const bool weight_gradients = call.grad.w1 || call.grad.gate_weight;
  b.rounded_x = take(rounded_room(call, call.d, kTile, call.grad.w1));
  b.rounded_gate_x = take(rounded_room(call, call.d, kTile, call.grad.gate_weight));
  b.rounded_dz = take(rounded_room(call, call.units, kTile, weight_gradients));
  b.rounded_dzt = take(rounded_room(call, kTile, call.units, call.grad.h));
  return b;
}

}  // namespace

TileBuffers take_tile_buffers(Workspace& workspace, const Call& call, bool backward) {
  return tile_buffers(call, backward, [&](Index floats) { return workspace.take(floats); });
}

TileBuffers with_own_tokens(TileBuffers shared, Workspace& workspace, const Call& call,
                            bool backward) {
  token_buffers(shared, call, backward, [&](Index floats) { return workspace.take(floats); });
  return shared;
}

Index tile_floats(const Call& call, bool backward) {
  Index total = 0;
  tile_buffers(call, backward, [&](Index floats) -> float* {
    total += floats;
    return nullptr;
  });
  return total;
}

Scratch take_scratch(Workspace& workspace, const Call& call, Index hops, bool backward) {
  Scratch s;
  s.s = workspace.take(room(hops, !backward));
  s.a = workspace.take(room(hops, !backward));
  s.at = workspace.take(room(hops, !backward && call.out.gram));
  s.kept = workspace.take(hops);
  s.dattention = workspace.take(room(hops, backward));
  s.dm = workspace.take(room(call.dv, call.grad.h || call.grad.values));
  return s;
}

}  // namespace sase
