// The memory that tiles and threads need for a call.
#pragma once

#include "ops/pool/kernel.h"
#include "platform/memory.h"

namespace sase::pool {

TileBuffers take_tile_buffers(Workspace& workspace, const Call& call, bool backward);

// The same buffers, but for those that reading the tokens fills.
TileBuffers with_own_tokens(TileBuffers shared, Workspace& workspace, const Call& call,
                            bool backward);

// What one tile's buffers take in all.
Index tile_floats(const Call& call, bool backward);

// For a thread that has at most `hops` in hand.
Scratch take_scratch(Workspace& workspace, const Call& call, Index hops, bool backward);

}  // namespace sase::pool
