#include "cli/line_editor.h"

#include <fcntl.h>
#include <histedit.h>
#include <langinfo.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <clocale>
#include <csignal>
#include <cstdio>

#include "core/error.h"
#include "core/log.h"
#include "text/utf8.h"

namespace weft::cli {
namespace {

constexpr int kRememberedMessages = 1000;

// Between the first two, a terminal puts the second two around what is pasted.
constexpr const char* kMarkPastes = "\033[?2004h";
constexpr const char* kLeavePastesUnmarked = "\033[?2004l";
constexpr const wchar_t* kPasteStart = L"\033[200~";
constexpr std::wstring_view kPasteEnd = L"\033[201~";

// No terminal sends this. It is bound to libedit's own command that ends the input.
constexpr const char* kAcceptKey = "\033[999~";

// Standard output may be wanted for the replies alone.
FILE* screen() { return isatty(STDERR_FILENO) != 0 ? stderr : stdout; }

void mark_pastes(bool on) {
  if (isatty(fileno(screen())) == 0) return;
  std::fputs(on ? kMarkPastes : kLeavePastesUnmarked, screen());
  std::fflush(screen());
}

// Terminals send a pasted line's end as \r, or as \r\n.
unsigned char insert_paste(EditLine* editor, int /*key*/) {
  std::wstring text;
  for (wchar_t letter = 0, last = 0; el_wgetc(editor, &letter) == 1; last = letter) {
    if (letter != L'\n' || last != L'\r') text += letter == L'\r' ? L'\n' : letter;
    if (!text.ends_with(kPasteEnd)) continue;
    text.resize(text.size() - kPasteEnd.size());
    break;
  }
  // libedit makes room for only twice the line at a time.
  for (const wchar_t letter : text) el_winsertstr(editor, std::wstring(1, letter).c_str());
  return CC_REFRESH;
}

unsigned char insert_line_break(EditLine* editor, int /*key*/) {
  el_winsertstr(editor, L"\n");
  return CC_REFRESH;
}

// Where pastes aren't marked, more input right behind Enter shows that nobody typed it.
unsigned char on_enter(EditLine* editor, int key) {
  pollfd input{STDIN_FILENO, POLLIN};
  if (poll(&input, 1, /*timeout=*/10) > 0) return insert_line_break(editor, key);
  el_push(editor, kAcceptKey);
  return CC_NORM;
}

unsigned char drop_line(EditLine* editor, int /*key*/) {
  const LineInfoW* line = el_wline(editor);
  const int length = line->lastchar - line->buffer;
  if (length == 0) {
    note("\n/exit or Ctrl-D ends the chat.");
    return CC_REDISPLAY;
  }
  el_cursor(editor, length);
  el_deletestr(editor, length);
  return CC_REFRESH;
}

unsigned char suspend(EditLine* editor, int /*key*/) {
  mark_pastes(false);
  el_set(editor, EL_PREP_TERM, 0);
  kill(0, SIGTSTP);  // The whole job, as the terminal would.
  el_set(editor, EL_PREP_TERM, 1);
  mark_pastes(true);
  return CC_REDISPLAY;
}

const char* chat_prompt(EditLine* /*editor*/) { return "> "; }

// libedit takes the characters' encoding from the locale, and messages must be UTF-8.
void use_utf8() {
  std::setlocale(LC_CTYPE, "");
  if (std::string_view(nl_langinfo(CODESET)) != "UTF-8") std::setlocale(LC_CTYPE, "C.UTF-8");
}

// The folder is private too, so nobody can open the file before its mode is set.
void make_private_file(const Path& path) {
  make_folder(path.parent_path());
  const bool is_closed = chmod(path.parent_path().c_str(), S_IRWXU) == 0;
  if (!is_closed || fchmod(File(path, O_WRONLY | O_CREAT).descriptor(), S_IRUSR | S_IWUSR) != 0)
    fail("{} can't be made private.", path.string());
}

}  // namespace

struct LineEditor::State {
  void remember(const std::string& message) {
    HistEvent event;
    if (!file.empty()) {  // Another chat may have added to it.
      history(past.get(), &event, H_CLEAR);
      history(past.get(), &event, H_LOAD, file.c_str());
    }
    if (!message.empty()) history(past.get(), &event, H_ENTER, message.c_str());
    if (!file.empty()) history(past.get(), &event, H_SAVE, file.c_str());
  }

  Path file;
  std::unique_ptr<History, decltype(&history_end)> past{history_init(), history_end};
  std::unique_ptr<EditLine, decltype(&el_end)> editor{el_init("weft", stdin, screen(), stderr),
                                                      el_end};
};

LineEditor::LineEditor(Path history_file) {
  use_utf8();
  state_ = std::make_unique<State>();
  try {
    if (!history_file.empty()) make_private_file(history_file);
    state_->file = std::move(history_file);
  } catch (const Error& error) {
    note("warning: the history won't be kept: {}", error.what());
  }
  HistEvent event;
  history(state_->past.get(), &event, H_SETSIZE, kRememberedMessages);
  history(state_->past.get(), &event, H_SETUNIQUE, 1);
  state_->remember("");

  EditLine* editor = state_->editor.get();
  el_set(editor, EL_EDITOR, "emacs");
  el_set(editor, EL_PROMPT, chat_prompt);
  el_set(editor, EL_HIST, history, state_->past.get());
  // Ctrl-C and Ctrl-Z come as keys, and \r and \n as they are.
  el_set(editor, EL_SETTY, "-d", "-isig", "-icrnl", "-inlcr", nullptr);
  el_set(editor, EL_BIND, "^R", "em-inc-search-prev", nullptr);
  el_set(editor, EL_BIND, "^W", "ed-delete-prev-word", nullptr);
  el_source(editor, nullptr);  // The user's ~/.editrc.
  const auto bind = [&](const wchar_t* name, unsigned char (*action)(EditLine*, int),
                        std::initializer_list<const wchar_t*> keys) {
    el_wset(editor, EL_ADDFN, name, name, action);
    for (const wchar_t* key : keys) el_wset(editor, EL_BIND, key, name, nullptr);
  };
  bind(L"weft-paste", insert_paste, {kPasteStart});
  bind(L"weft-line-break", insert_line_break, {L"\033\r", L"\033\n"});
  bind(L"weft-enter", on_enter, {L"\r", L"\n"});
  bind(L"weft-drop", drop_line, {L"^C"});
  bind(L"weft-suspend", suspend, {L"^Z"});
  el_set(editor, EL_BIND, kAcceptKey, "ed-newline", nullptr);
}

LineEditor::~LineEditor() = default;

std::optional<std::string> LineEditor::read() {
  EditLine* editor = state_->editor.get();
  el_resize(editor);
  el_set(editor, EL_PREP_TERM, 1);  // libedit would show the prompt first.
  int size = 0;
  mark_pastes(true);
  const wchar_t* line = el_wgets(editor, &size);
  mark_pastes(false);
  if (line == nullptr) {
    std::fputc('\n', stderr);
    return {};
  }
  std::string message;
  for (const wchar_t letter : std::wstring_view(line, size)) message += utf8::encode(letter);
  message.erase(message.find_last_not_of('\n') + 1);
  state_->remember(message);
  return message;
}

}  // namespace weft::cli
