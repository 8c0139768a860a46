// Vec<T, N> and its arithmetic, conversions and lane moves.
//
// No header here includes a system header, because those dominate a kernel's compile time.
#pragma once

#include "convert.h"
#include "divide.h"
#include "lanes.h"
#include "vec.h"
