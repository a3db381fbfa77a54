#!/bin/bash
# AlphaFold2's two stages of training. Run it from the repository's root, with the environment active:
#
#   bash scripts/train_alphafold2.sh [--OPTION=VALUE ...] MMCIF ALIGNMENTS TEMPLATES RUN DATE [FLAGS]
#
# The options are sbatch's, such as --nodes=16. It submits RUN/initial, and RUN/finetuning to follow
# it. With --local in their place, the stages run on this machine. FLAGS are those of
# train_openfold.py; they go to both stages, and override what is set here.
#
# The same command continues a run that was stopped, on any number of GPUs that divides the batch
# (times --sample_shards).

set -euo pipefail

BATCH=128
steps_for() { echo $((($1 + BATCH - 1) / BATCH)); }

BOTH=(--global_batch_size "$BATCH" --set optimizer.eps=1e-6 --set optimizer.clip_per_sample=true)
INITIAL=(
    --config_preset initial_training --max_steps "$(steps_for 10000000)" --learning_rate 1e-3
    --set optimizer.warmup_steps="$(steps_for 128000)"
    --set optimizer.start_decay_after_n_steps="$(steps_for 6400000)"
)
FINETUNING=(
    --config_preset finetuning --max_steps "$(steps_for 1500000)" --learning_rate 5e-4
    --set optimizer.warmup_steps=0
    --seed 1 # or it would draw the first stage's chains again, in the same order
)

refuse() {
    echo "$0: $1" >&2
    exit 1
}

is_local=false
sbatch_options=()
while [[ ${1:-} == -* ]]; do
    case $1 in
    --local) is_local=true ;;
    -h | --help) exec sed -n '2,/^$/s/^# \{0,1\}//p' "$0" ;;
    --*) sbatch_options+=("$1") ;;
    *) refuse "write sbatch's option $1 in its long form, such as --nodes=16" ;;
    esac
    shift
done
(($# >= 5)) || refuse "give MMCIF ALIGNMENTS TEMPLATES RUN DATE; --help says more"
[[ $5 == [0-9]*-*-* ]] || refuse "'$5' stands where the date belongs; write options as --nodes=16"
[[ -f train_openfold.py ]] || refuse "run it from the repository's root"

initial=("$1" "$2" "$3" "$4/initial" "$5" "${BOTH[@]}" "${INITIAL[@]}" "${@:6}")
finetuning=("$1" "$2" "$3" "$4/finetuning" "$5" "${BOTH[@]}" "${FINETUNING[@]}" "${@:6}")
finetuning+=(--init_weights "$4/initial/weights.safetensors")

if $is_local; then
    ((${#sbatch_options[@]} == 0)) || refuse "${sbatch_options[0]} is for sbatch, not for --local"
    python train_openfold.py --resume_from_ckpt auto "${initial[@]}"
    exec python train_openfold.py --resume_from_ckpt auto "${finetuning[@]}"
fi

command -v sbatch >/dev/null || refuse "sbatch is not installed; --local trains on this machine"
submit=(sbatch --parsable ${sbatch_options[@]+"${sbatch_options[@]}"})
first=$("${submit[@]}" scripts/slurm/train.sbatch "${initial[@]}")
echo "Job ${first%%;*} trains $4/initial."
# A job that requeues itself keeps its id, so the second stage waits for its real end.
after=(--dependency="afterok:${first%%;*}" --kill-on-invalid-dep=yes)
second=$("${submit[@]}" "${after[@]}" scripts/slurm/train.sbatch "${finetuning[@]}")
echo "Job ${second%%;*} then trains $4/finetuning."
