# Fine-tunes a small model on examples/chats.jsonl, and shows an answer and a score before and
# after. The score is on examples/questions.jsonl, which asks the same things in other words.
# Sourced by ./run.

demo() {
  local weft=$BUILD/bin/weft out=runs/demo question="What is weft?"
  local model=(--model HuggingFaceTB/SmolLM2-135M-Instruct) training=(--lora 16 --lr 1e-3 --epochs 8)
  local ask=(generate --chat --prompt "$question" --max-tokens 90) before
  local score=(eval --data examples/questions.jsonl --metric exact --max-tokens 90) first last
  score+=(--out runs/demo-wrong.jsonl)
  if ! before=$("$weft" "${ask[@]}" "${model[@]}"); then
    say "the hub can't be reached, so a tiny model is trained from scratch instead"
    model=(--model examples/tiny-model --from-scratch) training=(--lr 3e-3 --epochs 80)
    before=$("$weft" "${ask[@]}" "${model[@]}" | tr -cd '[:print:]')
  fi
  mkdir -p runs
  first=$("$weft" "${score[@]}" "${model[@]}")
  "$weft" train "${model[@]}" --data examples/chats.jsonl "${training[@]}" \
    --batch 1 --seq 256 --out "$out" --overwrite
  last=$("$weft" "${score[@]}" --model "$out")
  printf '\n> %s\n\nBefore: %s\n\nAfter: ' "$question" "$before"
  "$weft" "${ask[@]}" --model "$out"
  printf '\nTalk to it with: %s chat --model %s\n' "${weft#"$PWD"/}" "$out"
  printf '\nOn questions that it was not trained on:\nBefore: %s\nAfter:  %s\n' "${first%%$'\n'*}" "$last"
}
