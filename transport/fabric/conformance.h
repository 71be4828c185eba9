// The contract of Fabric as tests. One joins with
//
//   INSTANTIATE_TEST_SUITE_P(Name, FabricConformance, testing::Values(FabricFactory(Make)));
#pragma once

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "gtest/gtest.h"
#include "transport/fabric/fabric.h"
#include "transport/fabric/test_link.h"

namespace rccl {

// If `fresh`, the environment has settings that an earlier fabric did not have.
using FabricFactory = std::function<absl::StatusOr<std::shared_ptr<Fabric>>(bool fresh)>;

class FabricConformance : public testing::TestWithParam<FabricFactory> {
 protected:
  void SetUp() override;
  void Restart(Variables variables);
  // Made of `count` real NICs from `first` on, or as many as the fabric has and can fuse.
  int Fused(int first, int count);
  // From two NICs to three others.
  absl::StatusOr<TestLink> Connect();

  std::shared_ptr<Fabric> fabric_;
  int real_count_ = 0;
};

}  // namespace rccl
