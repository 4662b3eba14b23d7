#ifndef GODWIT_ARGS_ROUTE_H
#define GODWIT_ARGS_ROUTE_H

#include "common.h"

#ifdef __cplusplus
namespace godwit::vulkan {
#endif

const int kMostUsed = 32;

struct RouteArgs {
  Matrix logits;
  Address ids;
  Address weights;
  int used;
  int renormalize;
};

#ifdef __cplusplus
}  // namespace godwit::vulkan
#endif
#endif
