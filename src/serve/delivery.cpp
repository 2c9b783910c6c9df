#include "serve/delivery.h"

namespace weft::serve {
namespace {

using Wake = Mailbox::Wake;

// After a write, a stream lets tokens gather for this long, unless they are its last. So while
// steps are shorter, the engine wakes nobody for a token, and several tokens share a write.
constexpr std::chrono::milliseconds kGathering{10};

// Returns false if the client leaves first.
bool await_mail(Connection& connection, Mailbox& mailbox, Wake when,
                std::optional<std::chrono::milliseconds> most = {}) {
  return !mailbox.ask_to_wake(when) || connection.wait_for(mailbox.bell(), most);
}

}  // namespace

Delivery::Delivery(EngineLoop& loop, Query query, ServedModel::Prepared prepared,
                   const std::string& model, RandomKey key, Stopwatch age)
    : responder_(std::move(query), std::move(prepared.context), model, key),
      ticket_(loop.submit(std::move(prepared.choices), age)) {}

std::string Delivery::whole(Connection& connection) {
  std::vector<ChoiceEvent> events;
  for (bool is_last = false; !is_last;) {
    if (!await_mail(connection, ticket_.mailbox(), Wake::kAtEnd))
      throw ApiError(499, "the client has left.");
    is_last = ticket_.mailbox().take(events);
    for (ChoiceEvent& event : events) responder_.add(std::move(event));
  }
  return responder_.whole();
}

void Delivery::stream(Connection& connection, const HttpResponse::Write& write) try {
  Mailbox& mailbox = ticket_.mailbox();
  std::vector<ChoiceEvent> events;
  if (!connection.flush()) return;  // The headers.
  while (await_mail(connection, mailbox, Wake::kAtNextEvent)) {
    const bool is_last = mailbox.take(events);
    for (ChoiceEvent& event : events) write(responder_.chunks_for(std::move(event)));
    if (is_last) return write(responder_.last_chunks());
    if (!connection.flush() || !await_mail(connection, mailbox, Wake::kAtEnd, kGathering)) return;
  }
} catch (const std::exception& error) {
  write(sse_event(ApiError::from(error).json()) + sse_event("[DONE]"));
}

}  // namespace weft::serve
