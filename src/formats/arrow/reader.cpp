// Reads Parquet and Arrow IPC a batch at a time, and hands out the rows.

#include <arrow/array.h>
#include <arrow/io/file.h>
#include <arrow/ipc/reader.h>
#include <arrow/memory_pool.h>
#include <arrow/record_batch.h>
#include <arrow/scalar.h>
#include <arrow/util/key_value_metadata.h>
#include <fcntl.h>
#include <parquet/arrow/reader.h>
#include <parquet/file_reader.h>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "formats/arrow/row_writer.h"
#include "formats/arrow_module.h"

namespace weft {
namespace {

constexpr int64_t kMostArrowMemory = 4 * kGiB;
constexpr int64_t kParquetBatchRows = 32;  // Few, since each row may be a whole book.

[[noreturn]] void refuse_damage(std::string_view cause) {
  cause = cause.substr(0, cause.find('\n'));
  refuse("{}. If it is cut short or damaged, get it again.",
         cause.substr(0, cause.find_last_not_of(". ") + 1));
}

void require_ok(const arrow::Status& status) {
  if (status.IsOutOfMemory()) {
    refuse("one part of it needs more than the limit of {}. Write it in smaller batches.",
           format_bytes(kMostArrowMemory));
  }
  if (!status.ok()) refuse_damage(status.message());
}

template <class T>
T checked(arrow::Result<T> result) {
  require_ok(result.status());
  return result.MoveValueUnsafe();
}

// It is never destroyed, since Arrow's I/O threads may free a buffer after its reader is gone.
arrow::MemoryPool* capped_pool() {
  static auto* pool = new arrow::CappedMemoryPool(arrow::system_memory_pool(), kMostArrowMemory);
  return pool;
}

using ArrowFile = std::shared_ptr<arrow::io::ReadableFile>;

struct Batches {
  std::shared_ptr<arrow::Schema> schema;
  // Null at the end. A batch has at least the wanted columns.
  std::function<std::shared_ptr<arrow::RecordBatch>()> next;
};

Batches parquet_batches(const ArrowFile& file, const ColumnTest& wanted) {
  parquet::ReaderProperties pages(capped_pool());
  pages.enable_buffered_stream();  // Otherwise a row group's columns are read whole.
  pages.set_buffer_size(256 * kKiB);
  pages.set_page_checksum_verification(true);
  parquet::ArrowReaderProperties columns(/*use_threads=*/false);
  columns.set_pre_buffer(false);
  columns.set_batch_size(kParquetBatchRows);
  columns.set_arrow_extensions_enabled(true);
  columns.set_coerce_int96_timestamp_unit(arrow::TimeUnit::MICRO);  // Nanoseconds end in 2262.
  const std::shared_ptr<parquet::arrow::FileReader> reader =
      checked(parquet::arrow::FileReader::Make(
          capped_pool(), parquet::ParquetFileReader::Open(file, pages), columns));

  const parquet::SchemaDescriptor& tree = *reader->parquet_reader()->metadata()->schema();
  std::vector<int> leaves;
  for (int leaf = 0; leaf < tree.num_columns(); ++leaf) {
    if (wanted(tree.GetColumnRoot(leaf)->name())) leaves.push_back(leaf);
  }
  Batches batches;
  require_ok(reader->GetSchema(&batches.schema));
  batches.next = [=, group = 0, rows = std::shared_ptr<arrow::RecordBatchReader>()]() mutable {
    for (;;) {
      std::shared_ptr<arrow::RecordBatch> batch = rows ? checked(rows->Next()) : nullptr;
      if (batch || group == reader->num_row_groups()) return batch;
      rows = checked(reader->GetRecordBatchReader({group++}, leaves));
    }
  };
  return batches;
}

Batches ipc_batches(const ArrowFile& file, ArrowFormat format) {
  arrow::ipc::IpcReadOptions options;
  options.memory_pool = capped_pool();
  options.use_threads = false;
  if (format == ArrowFormat::kIpcStream) {
    require_ok(file->Seek(0));
    const auto reader = checked(arrow::ipc::RecordBatchStreamReader::Open(file, options));
    return {reader->schema(), [reader] { return checked(reader->Next()); }};
  }
  const auto reader = checked(arrow::ipc::RecordBatchFileReader::Open(file, options));
  return {reader->schema(), [reader, index = 0]() mutable {
            const bool more = index < reader->num_record_batches();
            return more ? checked(reader->ReadRecordBatch(index++)) : nullptr;
          }};
}

// What the `datasets` library records about each column, such as the names of its classes.
Json features_of(const arrow::Schema& schema) {
  if (!schema.metadata() || !schema.metadata()->Contains("huggingface")) return {};
  const Json all = parse_json(checked(schema.metadata()->Get("huggingface")), "its metadata");
  return part_of(part_of(all, "info"), "features");
}

class RowReader {
 public:
  RowReader(const File& file, ArrowFormat format, ColumnTest wanted)
      : file_(checked(arrow::io::ReadableFile::Open(fcntl(file.descriptor(), F_DUPFD_CLOEXEC, 0),
                                                    capped_pool()))),
        format_(format),
        wanted_(std::move(wanted)) {}

  std::optional<ArrowRow> next() try {
    if (!batches_.schema) open();
    while (row_ == rows_) {
      if (!read_batch()) return {};
    }
    return write_row(row_++);
  } catch (const parquet::ParquetStatusException& error) {
    require_ok(error.status());
    throw;
  } catch (const parquet::ParquetException& error) {
    refuse_damage(error.what());
  }

 private:
  struct Column {
    std::string name;
    bool wanted;
    std::shared_ptr<arrow::Array> values;  // Of the current batch.
  };

  void open() {
    batches_ = format_ == ArrowFormat::kParquet ? parquet_batches(file_, wanted_)
                                                : ipc_batches(file_, format_);
    if (batches_.schema->num_fields() > kMaxColumns) {
      refuse("it has more than {} columns. Write it again without the unused ones.", kMaxColumns);
    }
    features_ = features_of(*batches_.schema);
    for (const std::string& name : batches_.schema->field_names()) {
      columns_.push_back({name, wanted_(name)});
    }
  }

  bool read_batch() {
    for (Column& column : columns_) column.values.reset();
    const std::shared_ptr<arrow::RecordBatch> batch = batches_.next();
    if (!batch) return false;
    require_ok(batch->Validate());
    for (Column& column : columns_) {
      if (!column.wanted) continue;
      column.values = batch->GetColumnByName(column.name);
      if (!column.values) refuse("two columns are named {:?}. Rename one.", column.name);
      // Arrow doesn't check a file's offsets unless asked to.
      require_ok(column.values->ValidateFull());
    }
    row_ = 0;
    rows_ = batch->num_rows();
    return true;
  }

  ArrowRow write_row(int64_t row) const {
    std::string json = "{";
    for (const Column& column : columns_) {
      if (json.size() > 1) json += ',';
      json += to_json_line(column.name) + ':';
      if (!column.wanted) {
        json += "{}";  // An unread column still has its name, for the messages that list them.
        continue;
      }
      try {
        append_json(*checked(column.values->GetScalar(row)), part_of(features_, column.name), json);
      } catch (const InputError& error) {
        return {.fault = fmt::format("in the column {:?}, {}", column.name, error.what())};
      }
    }
    json += '}';
    return {.json = std::move(json)};
  }

  ArrowFile file_;
  ArrowFormat format_;
  ColumnTest wanted_;
  Batches batches_;
  Json features_;
  std::vector<Column> columns_;
  int64_t row_ = 0;
  int64_t rows_ = 0;
};

ArrowRows open_rows(const File& file, ArrowFormat format, const ColumnTest& wanted) {
  return [reader = std::make_shared<RowReader>(file, format, wanted)] { return reader->next(); };
}

}  // namespace
}  // namespace weft

const weft::ArrowModule* weft_arrow_module() {
  static constexpr weft::ArrowModule kModule{weft::open_rows};
  return &kModule;
}
