// Asks every rank of a team how it stands, even while the team is stuck or has failed.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <utility>

#include "transport/control/frame.h"
#include "transport/control/team.h"

namespace rccl {

// The call floods the links that news takes, and each answer goes back the way by which the call
// first came. So it opens no link, and a rank that is stopped hides no other. The frames' tag is
// the asking rank and the number of its call; an answer's payload starts with its rank. Not
// thread-safe.
class RollCall {
 public:
  using Sender = std::function<void(int to, FrameType type, SharedBytes payload, uint64_t tag)>;

  RollCall(int rank, int size, const std::set<int>* neighbours, Sender send)
      : rank_(rank), size_(size), neighbours_(neighbours), send_(std::move(send)) {}

  void AnswerWith(Team::Respondent respondent) { respondent_ = std::move(respondent); }
  void Begin(std::string question);
  // To this rank's latest call, so far.
  const std::map<int, std::string>& answers() const { return answers_; }

  void OnCall(int from, const Frame& frame);
  void OnAnswer(const Frame& frame);

 private:
  struct Way {
    uint32_t number = 0;  // Of the asker's latest call. They count from 1.
    int back = 0;
  };

  void Spread(int from, uint64_t tag, const SharedBytes& question);

  const int rank_;
  const int size_;
  const std::set<int>* neighbours_;
  const Sender send_;
  Team::Respondent respondent_;
  std::map<int, Way> ways_;  // By asker.
  std::map<int, std::string> answers_;
};

}  // namespace rccl
