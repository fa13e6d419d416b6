// The torch operators that read files and their JPEG headers, and decode a single file.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstring>

#include "binding/arrays.h"
#include "cpu/run.h"
#include "cpu/threads.h"
#include "jpeg/header.h"
#include "plan/error.h"

namespace torchaug::cpu {
namespace {

constexpr int64_t kMaxFileBytes = INT32_MAX;
// Waking a thread takes about as long as reading this many cached files.
constexpr int64_t kMinFilesPerThread = 4;

struct FileDescriptor {
  const int value;
  ~FileDescriptor() {
    if (value >= 0) close(value);
  }
};

// Returns 0 and sets `contents`, or returns an errno value. ENODATA is an empty file, and ESPIPE a pipe or a device.
int read_file(const char* path, const Tensor& prototype, std::optional<Tensor>& contents) noexcept {
  // Without O_NONBLOCK, opening a pipe could wait forever.
  const FileDescriptor file{int(TEMP_FAILURE_RETRY(open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)))};
  struct stat status;
  if (file.value < 0 || fstat(file.value, &status)) return errno;
  if (!S_ISREG(status.st_mode)) return S_ISDIR(status.st_mode) ? EISDIR : ESPIPE;
  if (status.st_size > kMaxFileBytes) return EFBIG;
  if (!status.st_size) return ENODATA;
  try {
    const Tensor tensor = torch::stable::new_empty(prototype, {status.st_size}, ScalarType::Byte);
    auto* const data = static_cast<uint8_t*>(tensor.mutable_data_ptr());
    for (int64_t offset = 0, count; offset < status.st_size; offset += count) {
      count = TEMP_FAILURE_RETRY(read(file.value, data + offset, status.st_size - offset));
      if (count <= 0) return count ? errno : EIO;
    }
    contents = tensor;
    return 0;
  } catch (const std::exception&) {
    return ENOMEM;
  }
}

// `paths` holds null-terminated paths. Writes each file's errno value to `errors`, and returns the bytes of those that
// have none.
std::vector<Tensor> read_files(const Tensor& paths, const Tensor& errors) {
  const std::span<const char> text = get_elements<const char>(paths, 0);
  std::vector<const char*> starts;
  for (auto start = text.begin(), end = start; (end = std::find(start, text.end(), 0)) != text.end(); start = end + 1) {
    starts.push_back(&*start);
  }
  const std::span<int64_t> codes = get_elements<int64_t>(errors, starts.size());
  std::vector<std::optional<Tensor>> contents(starts.size());
  std::atomic<size_t> next_index = 0;
  run_on_threads(limit_thread_count(starts.size() / kMinFilesPerThread), [&]() noexcept {
    for (size_t index; (index = next_index++) < starts.size();) {
      codes[index] = read_file(starts[index], paths, contents[index]);
    }
  });
  std::vector<Tensor> results;
  for (std::optional<Tensor>& tensor : contents) {
    if (tensor) results.push_back(std::move(*tensor));
  }
  return results;
}

// Writes each file's stored height and width, and its `Header::orientation`. All are 0 for an unsupported one.
void read_jpeg_headers(const std::vector<Tensor>& files, const Tensor& headers) {
  auto output = get_elements<int64_t>(headers, 3 * files.size()).begin();
  for (const Tensor& file : files) {
    const std::optional<jpeg::Header> header = jpeg::parse_header(get_elements<const uint8_t>(file, 0));
    *output++ = header ? header->height : 0;
    *output++ = header ? header->width : 0;
    *output++ = header ? header->orientation : 0;
  }
}

// Returns the (3, H, W) pixels of a regular and upright JPEG file, or else an empty tensor. After a kernel all Python
// code is cold, so building this plan there would take a fifth of a small file's time.
Tensor decode_regular_jpeg(const Tensor& contents, const std::string& isa) {
  const std::optional<jpeg::Header> header = jpeg::parse_header(get_elements<const uint8_t>(contents, 0));
  if (header && header->orientation == 1) {
    const double height = header->height, width = header->width;
    const double records[] = {double(Op::kDecode), 0, 5, 0, height, width, 1, 1, double(Op::kStore), 0, 2, 0, -1};
    try {
      const Tensor pixels = torch::stable::new_empty(contents, {3, header->height, header->width});
      const Program program =
          lower(records, std::size(records), to_arrays({contents}, false), to_arrays({pixels}, true));
      Queue queue(program, pixels.numel(), isa);
      queue.work();
      queue.finish();
      return pixels;
    } catch (const Error&) {  // the general path reports it
    }
  }
  return torch::stable::new_empty(contents, {0});
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(torchaug_ext, library) {
  library.def("read_files(Tensor paths, Tensor(a!) errors) -> Tensor[]");
  library.def("read_jpeg_headers(Tensor[] files, Tensor(a!) headers) -> ()");
  library.def("decode_regular_jpeg(Tensor contents, str isa) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(torchaug_ext, CPU, library) {
  library.impl("read_files", TORCH_BOX(&read_files));
  library.impl("read_jpeg_headers", TORCH_BOX(&read_jpeg_headers));
  library.impl("decode_regular_jpeg", TORCH_BOX(&decode_regular_jpeg));
}

}  // namespace torchaug::cpu
