#include "transport/control/consensus.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace rccl {

absl::StatusOr<std::vector<std::string>> GatherAt(Team& team, std::string_view step,
                                                  std::string_view bytes, const WaitLimit& limit) {
  const std::string head = absl::StrCat(step, "\n");
  ASSIGN_OR_RETURN(std::vector<std::string> answers,
                   team.AllGather(absl::StrCat(head, bytes), limit));
  for (int rank = 0; rank < team.size(); ++rank) {
    std::string& answer = answers[rank];
    if (!answer.starts_with(head)) {
      return absl::FailedPreconditionError(
          absl::StrCat("ranks disagree: ", team.Describe(team.rank()), " is in ", step, ", but ",
                       team.Describe(rank), " is in ", answer.substr(0, answer.find('\n'))));
    }
    answer.erase(0, head.size());
  }
  return answers;
}

absl::Status AgreeOn(Team& team, std::string_view step, const WaitLimit& limit,
                     absl::Status& outcome) {
  // The code, then the message.
  const std::string own = static_cast<char>(outcome.code()) + std::string(outcome.message());
  ASSIGN_OR_RETURN(const std::vector<std::string> outcomes, GatherAt(team, step, own, limit));
  const auto code = [](const std::string& text) { return static_cast<absl::StatusCode>(text[0]); };
  const auto worst = std::ranges::max_element(outcomes, {}, [&](const std::string& text) {
    return code(text) == absl::StatusCode::kResourceExhausted ? 2
                                                              : code(text) != absl::StatusCode::kOk;
  });
  if (code(*worst) == absl::StatusCode::kOk) return absl::OkStatus();
  outcome = {code(*worst), absl::StrCat(team.Describe(static_cast<int>(worst - outcomes.begin())),
                                        ": ", worst->substr(1))};
  return absl::OkStatus();
}

}  // namespace rccl
