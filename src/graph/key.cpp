#include "graph/key.h"

#include <algorithm>
#include <cstring>

namespace tutti {

void Key::add_list(std::span<const int64_t> words) {
  add(std::ssize(words));
  for (const int64_t word : words) add(word);
}

void Key::add_text(std::string_view text) {
  add(std::ssize(text));
  for (size_t at = 0; at < text.size(); at += sizeof(int64_t)) {
    int64_t word = 0;
    std::memcpy(&word, &text[at], std::min(sizeof word, text.size() - at));
    add(word);
  }
}

void Key::add_type(const Type& type) {
  add(static_cast<int64_t>(type.dtype) * 2 + (type.dense ? 1 : 0));
  add_list(type.shape);
  add_list(type.order);
}

void Key::add_layout(const Layout& layout) {
  add(static_cast<int64_t>(layout.kind) * 256 + static_cast<int64_t>(layout.reduce));
  add(std::ssize(layout.shares));
  for (const Share& share : layout.shares) {
    add(share.device);
    add(share.end);
  }
  for (const int64_t word : {int64_t{layout.cut.dim}, layout.cut.outer, layout.cut.size}) add(word);
}

Key structure_of(const Graph& graph) {
  Key key;
  for (const Type& type : graph.values) {
    key.add(type.rank());
    for (const int64_t size : type.shape) key.add(std::min<int64_t>(size, 2));
  }
  for (const Node& node : graph.nodes) {
    key.add_text(node.op);
    key.add(std::ssize(node.inputs));
    for (const ValueId input : node.inputs) key.add(input);
    for (const ValueId output : node.outputs) key.add(output);
  }
  return key;
}

}  // namespace tutti
