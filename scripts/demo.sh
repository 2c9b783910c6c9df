# Fine-tunes a small model on examples/chats.jsonl, and shows an answer before and after.
# Sourced by ./run.

demo() {
  local weft=$BUILD/bin/weft out=runs/demo question="What is weft?"
  local model=(--model HuggingFaceTB/SmolLM2-135M-Instruct) training=(--lora 16 --lr 1e-3 --epochs 8)
  local ask=(generate --chat --prompt "$question" --max-tokens 90) before
  if ! before=$("$weft" "${ask[@]}" "${model[@]}"); then
    say "the hub can't be reached, so a tiny model is trained from scratch instead"
    model=(--model examples/tiny-model --from-scratch) training=(--lr 3e-3 --epochs 80)
    before=$("$weft" "${ask[@]}" "${model[@]}" | tr -cd '[:print:]')
  fi
  "$weft" train "${model[@]}" --data examples/chats.jsonl "${training[@]}" \
    --batch 1 --seq 256 --out "$out" --overwrite
  printf '\n> %s\n\nBefore: %s\n\nAfter: ' "$question" "$before"
  "$weft" "${ask[@]}" --model "$out"
  printf '\nTalk to it with: %s chat --model %s\n' "${weft#"$PWD"/}" "$out"
}
