// Tiled attention with an online softmax. Generated code supplies the mods and calls
// `attention::forward` or `attention::backward`.
//
// Keys lie along the lanes. From large to small, the work is cut into
//   a tile    queries that share key heads and a row of the block mask: one task
//   a chunk   keys that are packed once for the whole tile
//   a strip   as many rows as one register tile has
//   a panel   as many keys as one register tile has
// Nothing is computed for a strip and a panel in which the mask hides every score.
//
// A mod is a function of a row, `mod(b, h, i, error)`. It does what does not depend on the key, and
// returns a function of one panel, whose first key is `j` and whose first `n` lanes exist:
//   mask   (j, n)                        -> which lanes are visible
//   score  (s, j, n, visible)            -> the modified scores
//   joint  (s, j, n, visible, softmax)   -> the gradient of s, where `softmax` maps the modified
//                                           scores to their gradient
#pragma once

#include "attention_backward.h"
#include "attention_forward.h"
