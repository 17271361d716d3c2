// Where a row is short and its pieces are tiny, one shuffle of a vector moves several of them.
#include "copy/pieces.h"
#include "runtime/launch.h"

namespace embmods {

// A shuffle takes about as long as this many moves.
constexpr int64_t kMovesPerShuffle = 3;

bool add_shuffles(RowProgram& program, c10::ArrayRef<Piece> pieces, IntArrayRef row_bytes) {
  constexpr int32_t kLaneBytes = sizeof(uint16_t), kBytes = Shuffle::kLanes * kLaneBytes;
  const int32_t bytes = row_bytes.back();
  if (target_for(at::kCPU) != Target::avx512 || bytes < kBytes || bytes > 16 * length(pieces))
    return false;
  std::vector<Place> origins;  // Of each lane of the output.
  for (const Piece& piece : pieces) {
    const Place from = piece.terms[0];
    const bool whole_lanes = (piece.width | from.offset | row_bytes[from.matrix]) % kLaneBytes == 0;
    if (piece.kind.to != Dtype::byte || !whole_lanes ||
        (from != kZeros && row_bytes[from.matrix] < kBytes))
      return false;
    for (int32_t i = 0; i < piece.width; i += kLaneBytes) origins.push_back(piece.term_at(0, i));
  }
  std::vector<Shuffle> shuffles;
  std::vector<std::pair<Place, int32_t>> wanted;
  for (int32_t done = 0; done < bytes; done += Shuffle::kVectors * kBytes) {
    // A vector that would pass the end of the row overlaps the one before it.
    const auto target = [&](int32_t vector) {
      return std::min(done + vector * kBytes, bytes - kBytes);
    };
    wanted.clear();
    for (int32_t i = 0; i < Shuffle::kVectors * Shuffle::kLanes; ++i) {
      wanted.emplace_back(origins[target(i / Shuffle::kLanes) / kLaneBytes + i % Shuffle::kLanes],
                          i);
    }
    std::sort(wanted.begin(), wanted.end());
    Shuffle* shuffle = nullptr;
    for (const auto& [place, i] : wanted) {
      if (!shuffle || place.matrix != shuffle->matrix || place.offset >= shuffle->offset + kBytes) {
        shuffle = &shuffles.emplace_back();
        shuffle->matrix = place.matrix;
        shuffle->offset = clamped<int64_t>(row_bytes[place.matrix] - kBytes, 0, place.offset);
      }
      const int32_t vector = i / Shuffle::kLanes, lane = i % Shuffle::kLanes;
      shuffle->lanes[vector][lane] = (place.offset - shuffle->offset) / kLaneBytes;
      shuffle->chosen[vector] |= uint32_t{1} << lane;
    }
    shuffle->is_last = true;
    for (int32_t v = 0; v < Shuffle::kVectors; ++v) shuffle->targets[v] = target(v);
    if (kMovesPerShuffle * shuffles.size() > pieces.size()) return false;
  }
  const auto by_matrix = [](const Shuffle& a, const Shuffle& b) { return a.matrix < b.matrix; };
  const auto [first, last] = std::minmax_element(shuffles.begin(), shuffles.end(), by_matrix);
  const auto start = static_cast<int32_t>(program.shuffles.size());
  program.passes.push_back({Dtype::byte, Dtype::byte, kShuffled, 1,
                            static_cast<int32_t>(row_bytes.size() - 1), first->matrix, last->matrix,
                            start, start + static_cast<int32_t>(shuffles.size())});
  program.shuffles.insert(program.shuffles.end(), shuffles.begin(), shuffles.end());
  program.num_moves += kMovesPerShuffle * shuffles.size();
  return true;
}

}  // namespace embmods
