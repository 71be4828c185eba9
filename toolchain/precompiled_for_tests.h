// What most testonly sources include: see cc.bzl.
#pragma once

#include <filesystem>
#include <fstream>
#include <random>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "toolchain/precompiled.h"
