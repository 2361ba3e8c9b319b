// The CUDA kernels. `backend.py` launches them, and owns the memory that they are pointed at.
//
// One launch serves any number of columns: `jobs` has an entry for each, and the grid's y axis
// runs over them. Threads share nothing, so tests can run this file on a host, a thread at a time.

typedef long long i64;
typedef unsigned long long u64;
typedef unsigned int u32;

#define KERNEL extern "C" __global__ void
#define FOR_EACH_JOB(job, count) for (i64 job = blockIdx.y; job < (count); job += gridDim.y)
#define FOR_EACH(i, count)                                             \
  for (i64 i = (i64)blockIdx.x * blockDim.x + threadIdx.x; i < (count); \
       i += (i64)gridDim.x * blockDim.x)

// An item is `words` numbers of `width` bytes each. `array` is a row of the window's `addresses`,
// which has the shape [flat array, piece]. Fields that name memory, such as `out`, hold addresses.
struct DenseJob { i64 array, width, words, out; };
struct ListJob { i64 array, width, words, team, out, out_offsets; };
struct RestartJob { i64 offsets, out; };
struct PadJob { i64 values, offsets, out, is_left, blank, width, words; };
struct CopyJob { i64 source, target, width, words; };
struct Choice { u32 piece, row; };

template <typename T>
__device__ void move_as(i64 out, i64 to, i64 source, i64 from) {
  ((T*)out)[to] = source ? ((const T*)source)[from] : (T)from;
}

// Copy the number `source[from]` to `out[to]`. If `source` is null, write the bits of `from`.
__device__ void move(i64 width, i64 out, i64 to, i64 source, i64 from) {
  if (width == 8) move_as<u64>(out, to, source, from);
  else if (width == 4) move_as<u32>(out, to, source, from);
  else if (width == 2) move_as<unsigned short>(out, to, source, from);
  else move_as<unsigned char>(out, to, source, from);
}

// Binary search: return the index of the last of `count` sorted `starts` that is not above `value`.
__device__ i64 stretch_of(const i64* starts, i64 count, i64 value) {
  i64 low = 0, high = count;
  while (high - low > 1) {
    i64 middle = (low + high) / 2;
    if (starts[middle] <= value) low = middle;
    else high = middle;
  }
  return low;
}

// This and `permute` must match `_plan/random.py`, bit for bit.
__device__ u32 hash16(u32 counter, u32 key) {
  u32 mixed = (counter ^ key) * 0x85EBCA6Bu;
  return ((mixed ^ (mixed >> 15)) * 0xC2B2AE35u) >> 16;
}

struct Order { i64 size, low_bits, height, keys[8]; };

__device__ u32 permute(const Order* order, u32 item) {
  u32 low_bits = order->low_bits, height = order->height, mask = (1u << low_bits) - 1;
  do {
    u32 high = item >> low_bits, low = item & mask;
    for (int round = 0; round < 8; round += 2) {
      high += (hash16(low, order->keys[round]) * height) >> 16;
      if (high >= height) high -= height;
      low = (low + hash16(high, order->keys[round + 1])) & mask;
    }
    item = (high << low_bits) | low;
  } while (item >= order->size);
  return item;
}

// Find the piece, and the row in it, for `rows` positions of the window from `first`.
// An order of size 0 leaves the rows unshuffled. One of size -1 is followed by the rows to take.
// `runs` has the shape [3, count]: first row in the window, piece, and first row in the piece.
KERNEL choose_rows(const Order* order, const i64* runs, i64 count, i64 first, i64 rows,
                   Choice* chosen) {
  FOR_EACH(i, rows) {
    i64 row = first + i;
    if (order->size > 0) row = permute(order, row);
    if (order->size < 0) row = ((const i64*)order)[1 + i];
    i64 run = stretch_of(runs, count, row);
    chosen[i].piece = runs[count + run];
    chosen[i].row = row - runs[run] + runs[2 * count + run];
  }
}

// Copy the chosen rows of the columns that are not lists. Each thread copies one word at a time.
KERNEL gather_dense(const DenseJob* jobs, i64 count, const i64* addresses, i64 pieces,
                    const Choice* chosen, i64 rows) {
  FOR_EACH_JOB(j, count) {
    DenseJob job = jobs[j];
    FOR_EACH(i, rows * job.words) {
      i64 row = job.words == 1 ? i : i / job.words;
      Choice choice = chosen[row];
      i64 source = addresses[job.array * pieces + choice.piece];
      move(job.width, job.out, i, source, (choice.row - row) * job.words + i);
    }
  }
}

// Write the length of each chosen list to `lengths`, which has the shape [column, row].
// Column `j` has its offsets in row `arrays[j]` of `addresses`, and its values in the next row.
KERNEL list_lengths(const i64* arrays, i64 count, const i64* addresses, i64 pieces,
                    const Choice* chosen, i64 rows, i64* lengths) {
  FOR_EACH_JOB(j, count) {
    FOR_EACH(i, rows) {
      Choice choice = chosen[i];
      const i64* offsets = (const i64*)addresses[arrays[j] * pieces + choice.piece];
      lengths[j * rows + i] = offsets[choice.row + 1] - offsets[choice.row];
    }
  }
}

// Copy the chosen lists, and write their new offsets. A `team` of threads copies each list.
// `ends` is one running sum over the `lengths` of all columns.
KERNEL gather_lists(const ListJob* jobs, i64 count, const i64* addresses, i64 pieces,
                    const Choice* chosen, i64 rows, const i64* ends) {
  FOR_EACH_JOB(j, count) {
    ListJob job = jobs[j];
    i64 before = j ? ends[j * rows - 1] : 0;
    FOR_EACH(i, rows * job.team) {
      i64 row = i / job.team, member = i % job.team;
      Choice choice = chosen[row];
      const i64* offsets = (const i64*)addresses[job.array * pieces + choice.piece];
      i64 values = addresses[(job.array + 1) * pieces + choice.piece];
      i64 from = offsets[choice.row], length = offsets[choice.row + 1] - from;
      i64 stop = ends[j * rows + row] - before, to = stop - length;
      if (member == 0) ((i64*)job.out_offsets)[row + 1] = stop;
      if (i == 0) ((i64*)job.out_offsets)[0] = 0;
      for (i64 word = member; word < length * job.words; word += job.team)
        move(job.width, job.out, to * job.words + word, values, from * job.words + word);
    }
  }
}

// Write each batch's offsets from 0. `summary` has the shape [3, column, batch], and gets the number
// of items, the shortest length and the longest. They must start as 0, the largest i64, and 0.
KERNEL restart_offsets(const RestartJob* jobs, i64 count, const i64* borders, i64 batches,
                       u64* summary) {
  FOR_EACH_JOB(j, count) {
    const i64* offsets = (const i64*)jobs[j].offsets;
    i64* out = (i64*)jobs[j].out;
    u64* items = summary + j * batches;
    u64* shortest = items + count * batches;
    u64* longest = shortest + count * batches;
    FOR_EACH(batch, batches) {
      out[borders[batch] + batch] = 0;
      items[batch] = offsets[borders[batch + 1]] - offsets[borders[batch]];
      if (borders[batch + 1] == borders[batch]) shortest[batch] = 0;
    }
    FOR_EACH(row, borders[batches]) {
      i64 batch = stretch_of(borders, batches, row);
      out[row + batch + 1] = offsets[row + 1] - offsets[borders[batch]];
      u64 length = offsets[row + 1] - offsets[row];
      // A stale read costs only a needless atomic, and most rows need none.
      if (length < shortest[batch]) atomicMin(shortest + batch, length);
      if (length > longest[batch]) atomicMax(longest + batch, length);
    }
  }
}

// Fill each batch's grid with its lists and with padding. Each thread writes one word at a time.
// `widths` has the shape [column, batch], and `starts` has [column, batch + 1].
KERNEL pad_lists(const PadJob* jobs, i64 count, const i64* borders, i64 batches,
                 const i64* widths, const i64* starts) {
  FOR_EACH_JOB(j, count) {
    PadJob job = jobs[j];
    const i64* offsets = (const i64*)job.offsets;
    const i64* own_starts = starts + j * (batches + 1);
    FOR_EACH(i, own_starts[batches] * job.words) {
      i64 cell = i / job.words, batch = stretch_of(own_starts, batches, cell);
      i64 width = widths[j * batches + batch], place = cell - own_starts[batch];
      i64 row = width ? borders[batch] + place / width : borders[batch + 1];
      i64 source = 0, item = 0;
      if (row < borders[batch + 1]) {
        item = (job.is_left ? offsets[row + 1] - width : offsets[row]) + place % width;
        if (item >= offsets[row] && item < offsets[row + 1]) source = job.values;
      }
      move(job.width, job.out, i, source, source ? (item - cell) * job.words + i : job.blank);
    }
  }
}

// Copy each job's run of words from its source to its target.
KERNEL copy_runs(const CopyJob* jobs, i64 count) {
  FOR_EACH_JOB(j, count) {
    CopyJob job = jobs[j];
    FOR_EACH(i, job.words) move(job.width, job.target, i, job.source, i);
  }
}
