// Which plans the kernel for short ones serves, and its arguments.
#pragma once

#include "collectives/gpu/kernel_arguments.h"
#include "collectives/schedule/plan.h"

namespace rccl {

// Returns false if the plan is not short. `arguments` has its `call` and `ports` already.
bool Shorten(const Plan& plan, ShortPlanArguments& arguments);

int ThreadsForShortPlan(const Plan& plan, int block_threads);

}  // namespace rccl
