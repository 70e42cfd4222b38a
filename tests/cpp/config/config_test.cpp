#include "config/config.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <cstdlib>
#include <map>
#include <string>

#include "tutti/error.h"

namespace tutti {
namespace {

using testing::AllOf;
using testing::HasSubstr;

/// Starts each test with no variable set, and puts back what was.
class ConfigTest : public testing::Test {
 protected:
  void SetUp() override {
    for (const char* name : {"TUTTI_DEVICES", "TUTTI_STRATEGY", "TUTTI_TIMEOUT", "TUTTI_DEBUG"}) {
      const char* value = std::getenv(name);
      saved_[name] = value == nullptr ? "" : value;
      unsetenv(name);
    }
  }

  void TearDown() override {
    for (const auto& [name, value] : saved_) set(name.c_str(), value);
  }

  static void set(const char* name, const std::string& value) { setenv(name, value.c_str(), 1); }

  static std::string refusal(const Settings& settings = {}) {
    try {
      resolve(settings);
    } catch (const Error& error) {
      return error.what();
    }
    return "accepted";
  }

 private:
  std::map<std::string, std::string> saved_;
};

TEST_F(ConfigTest, UnsetAndEmptyVariablesGiveTheDefaults) {
  set("TUTTI_DEVICES", "");
  set("TUTTI_TIMEOUT", "  ");
  const Config config = resolve({});
  EXPECT_TRUE(config.devices.empty());
  EXPECT_EQ(config.strategy, Strategy::kAuto);
  EXPECT_EQ(config.timeout_seconds, 300);
  EXPECT_EQ(config.debug, 0);
}

TEST_F(ConfigTest, ReadsVariablesWhateverTheirCaseAndSpaces) {
  set("TUTTI_DEVICES", " CPU ,\t2 X cpu");
  set("TUTTI_STRATEGY", " Data\n");
  set("TUTTI_TIMEOUT", " 2.5E1 ");
  set("TUTTI_DEBUG", " 2");
  const Config config = resolve({});
  EXPECT_EQ(config.devices.size(), 3);
  EXPECT_EQ(config.strategy, Strategy::kData);
  EXPECT_EQ(config.timeout_seconds, 25);
  EXPECT_EQ(config.debug, 2);
}

TEST_F(ConfigTest, AnArgumentOverridesEvenABadVariable) {
  for (const char* name : {"TUTTI_DEVICES", "TUTTI_STRATEGY", "TUTTI_TIMEOUT"}) set(name, "nonsense");
  const Config config = resolve({.devices = "64xcpu", .strategy = "single", .timeout = 0.1});
  EXPECT_EQ(config.devices.size(), 64);
  EXPECT_EQ(config.strategy, Strategy::kSingle);
  EXPECT_EQ(config.timeout_seconds, 0.1);
}

TEST_F(ConfigTest, RefusesBadDeviceLists) {
  for (const std::string value : {"", "gpu", "cpu,", ",cpu", "0xcpu", "-1xcpu", "xcpu", "2x", "2", "1.5xcpu", "2x2xcpu",
                                  "cpu:0", "65xcpu", "cpu,64xcpu", "cpu,2147483647xcpu", "99999999999999999999xcpu"}) {
    EXPECT_THAT(refusal({.devices = value}), AllOf(HasSubstr("devices=\"" + value + "\""), HasSubstr("4xcpu")));
  }
}

TEST_F(ConfigTest, SaysWhatIsNotSupportedYet) {
  for (const char* value : {"cuda:1", "cpu,CUDA:0", "sim", "4xsim"}) {
    EXPECT_THAT(refusal({.devices = value}), HasSubstr("not supported yet")) << value;
  }
  for (const char* value : {"pipeline", "Tensor"}) {
    EXPECT_THAT(refusal({.strategy = value}), HasSubstr("not supported yet")) << value;
  }
}

TEST_F(ConfigTest, NamesTheSettingAsItWasGiven) {
  EXPECT_EQ(refusal({.strategy = "Fast"}),
            "tutti: the setting strategy=\"Fast\" is not valid. It accepts auto, single or data.");
  set("TUTTI_STRATEGY", "Fast");
  EXPECT_EQ(refusal(), "tutti: TUTTI_STRATEGY=\"Fast\" is not valid. It accepts auto, single or data.");
}

TEST_F(ConfigTest, RefusesBadTimeouts) {
  for (const double value : {0.0, -1.0, 1e10, HUGE_VAL, std::nan("")}) {
    EXPECT_THAT(refusal({.timeout = value}), AllOf(HasSubstr("timeout="), HasSubstr("seconds"))) << value;
  }
  for (const std::string value : {"soon", "5s", "0", "nan", "1e999"}) {
    set("TUTTI_TIMEOUT", value);
    EXPECT_THAT(refusal(), HasSubstr("TUTTI_TIMEOUT=\"" + value + "\""));
  }
}

TEST_F(ConfigTest, RefusesBadDebugLevels) {
  for (const std::string value : {"3", "-1", "yes", "1.0"}) {
    set("TUTTI_DEBUG", value);
    EXPECT_THAT(refusal(), HasSubstr("TUTTI_DEBUG=\"" + value + "\""));
  }
}

TEST_F(ConfigTest, MergingReplacesOnlyWhatIsSet) {
  const Settings first = merged({.devices = "cpu", .strategy = "data", .timeout = 1}, {.strategy = "single"});
  EXPECT_EQ(first.devices, "cpu");
  EXPECT_EQ(first.strategy, "single");
  EXPECT_EQ(first.timeout, 1);
  const Settings second = merged(first, {.devices = "2xcpu", .timeout = 2});
  EXPECT_EQ(second.devices, "2xcpu");
  EXPECT_EQ(second.strategy, "single");
  EXPECT_EQ(second.timeout, 2);
}

}  // namespace
}  // namespace tutti
