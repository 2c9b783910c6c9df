# The program itself says what may come next.
function __weft_offers
    set -l words (commandline -opc)
    set -l current (commandline -ct)
    $words[1] --complete $words[2..] "$current" 2>/dev/null | string match -r '.+'
end
complete -c weft -n 'count (__weft_offers) >/dev/null' -f -a '(__weft_offers)'
