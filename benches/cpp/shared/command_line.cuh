// A number of ranks, and then flags that each take a list with commas.

#pragma once

#include <algorithm>
#include <charconv>
#include <map>
#include <sstream>

#include "common.cuh"

using Words = std::vector<std::string>;

class CommandLine {
 public:
  int ranks;

  CommandLine(const Words& words, const Words& flags, const char* usage) : usage(usage) {
    if (words.size() % 2 == 0) refuse("the number of ranks, or a flag's list, is missing");
    ranks = std::stoi(among({"2", "4", "8"}, {words[0]})[0]);
    for (size_t at = 1; at < words.size(); at += 2) {
      if (!std::ranges::count(flags, words[at])) refuse("there is no flag `" + words[at] + "`");
      lists[words[at]] = split(words[at + 1]);
    }
  }

  // Without the flag, all of them.
  Words choices(const std::string& flag, const Words& all) const {
    return lists.contains(flag) ? among(all, lists.at(flag)) : all;
  }

  std::vector<int> numbers(const std::string& flag, int least, int most, const std::vector<int>& usual) const {
    if (!lists.contains(flag)) return usual;
    std::vector<int> all;
    for (const std::string& word : lists.at(flag)) {
      int number = 0;
      const char* end = word.data() + word.size();
      const auto [stop, error] = std::from_chars(word.data(), end, number);
      if (stop != end || error != std::errc() || number < least || number > most) {
        refuse(flag + ": `" + word + "` is no number from " + std::to_string(least) + " to " + std::to_string(most));
      }
      all.push_back(number);
    }
    return all;
  }

 private:
  const char* usage;
  std::map<std::string, Words> lists;

  [[noreturn]] void refuse(const std::string& why) const { fail(why + "\n\n" + usage); }

  static Words split(const std::string& list) {
    Words words;
    std::istringstream text(list + ",");
    for (std::string word; std::getline(text, word, ',');) words.push_back(word);
    return words;
  }

  Words among(const Words& all, const Words& chosen) const {
    for (const std::string& word : chosen) {
      if (!std::ranges::count(all, word)) refuse("`" + word + "` is none of the choices");
    }
    return chosen;
  }
};
