"""The rows of `benchmarks.interfaces`. They run in order, and later jobs read the outputs of earlier ones.

The working directory has the corpora `corpus` and `sample`, the backbone `tiny`, a linear `model` and a custom head.
The corpus is cached as `rated`, since a directory with its name would be read instead of the cache.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Job:
    title: str
    arguments: str | None  # of the command
    statement: str | None  # the same in Python
    reuses_digests: bool = False  # by default, the digest cache is empty
    has_fixed_input: bool = False  # timed only with the smallest corpus


def create_probe_job(title, out, options, keywords, corpus="rated"):
    return Job(title, f"probe {corpus} {options} --out {out}", f"probe('{corpus}', {keywords}, out='{out}')")


def create_cached_predict_job(title, model):
    return Job(title, f"predict {model} rated", f"load_model('{model}').score('rated')")


def create_transfer_jobs(command, cache):
    arguments, call = f"{command} remote --frames --cache {cache}", f"{command}('remote', frames=True, cache='{cache}'"
    return [
        Job(f"`{command} --dry-run`", f"{arguments} --dry-run", f"{call}, dry_run=True)"),
        Job(f"`{command}`", arguments, f"{call})"),
    ]


EXTRACT_ARGUMENTS = "extract corpus/labels.csv --name rated --backbone tiny --frames 32"
EXTRACT_CALL = "extract('corpus/labels.csv', 'tiny', name='rated', frames=32"
FEATURES = "features = open_cache().features('rated', 'tiny')"
CLOSED_FORM = "--method ridge,kernel", "method='ridge,kernel'"
PIPELINE = 'corpora = ["sample"]\nbackbones = ["tiny", "mfcc"]\nmethods = ["transformer", "vivit"]\nepochs = 1\n'

AUDIO_JOBS = [
    Job("Decoding and resampling alone", None, "decode_files('corpus/all')"),
    Job("`predict`", "predict model corpus/all --backbone tiny", "load_model('model', 'tiny').predict('corpus/all')"),
    Job(
        "`predict --timeline`",
        "predict model corpus/all --backbone tiny --timeline timeline.csv",
        "load_model('model', 'tiny').predict_timeline('corpus/all')",
    ),
    Job(
        "`compare`, of two halves",
        "compare model corpus/old corpus/new --backbone tiny",
        "compare('model', ['corpus/old', 'corpus/new'], backbone='tiny', out='compared').to_json()",
    ),
    Job("`extract --dry-run`", f"{EXTRACT_ARGUMENTS} --dry-run", f"{EXTRACT_CALL}, dry_run=True)"),
    Job("`extract`", EXTRACT_ARGUMENTS, f"{EXTRACT_CALL})"),
    Job(
        "`extract`, three targets for cached audio",
        "extract corpus/targets.csv --name multi --backbone tiny --frames 32 --target SIG,BAK,OVRL",
        "extract('corpus/targets.csv', 'tiny', name='multi', frames=32, target='SIG,BAK,OVRL')",
        reuses_digests=True,
    ),
]
STUDY_JOBS = [
    create_probe_job("`probe --method ridge,kernel`", "closed", *CLOSED_FORM),
    create_probe_job("The same, with nothing left to do", "closed", *CLOSED_FORM),
    create_probe_job("The same, adding `--baseline`", "closed", f"{CLOSED_FORM[0]} --baseline a=corpus/a.txt",
                     f"{CLOSED_FORM[1]}, baseline={{'a': 'corpus/a.txt'}}"),
    create_probe_job("The same, adding `ensemble`", "closed", "--method ridge,kernel,ensemble",
                     "method='ridge,kernel,ensemble'"),
    create_probe_job("`probe --method ridge,kernel`, three targets", "targets", *CLOSED_FORM, corpus="multi"),
    create_probe_job("`probe --method ll,bl,ws,am`", "networks", "--method ll,bl,ws,am --epochs 2",
                     "method='ll,bl,ws,am', epochs=2"),
    create_probe_job("`probe --head`", "custom", "--head mine=attention_head.py:LayerAttention --epochs 2",
                     "heads={'mine': LayerAttention}, epochs=2"),
    create_probe_job("`probe --from --method linear`", "adapted", "--from model --method linear",
                     "start='model', method='linear'"),
    Job("`report`", "report networks", "report('networks')"),
    create_cached_predict_job("`predict` from the cache, an ensemble",
                              "closed/models/rated_tiny_ensemble_default_seed0"),
    create_cached_predict_job("The same, three targets", "targets/models/multi_tiny_kernel_default_seed0"),
    Job("`evaluate`", "evaluate corpus/a.txt --labels rated", "evaluate('corpus/a.txt', labels='rated')"),
    Job(
        "`evaluate --out`, three predictors",
        "evaluate corpus/a.txt corpus/b.txt corpus/c.txt --labels rated --out rivals",
        "evaluate(['corpus/a.txt', 'corpus/b.txt', 'corpus/c.txt'], labels='rated', out='rivals')",
    ),
]  # fmt: skip
CACHE_JOBS = [
    Job("`read_means` and `mean`", None, f"{FEATURES}; features.read_means([2]); features.mean"),
    Job("`frames`, of each clip", None, f"{FEATURES}; [*map(features.frames, features.ids)]"),
    Job("`FeatureDataset`, an epoch of means", None, f"{FEATURES}; run_epoch(FeatureDataset(features))"),
    Job("The same, of frames", None, f"{FEATURES}; run_epoch(FeatureDataset(features, tier='frames'), collate_frames)"),
    Job("`relabel`", "relabel corpus/edited.csv --name rated", "relabel('corpus/edited.csv', name='rated')"),
    Job("`ls`", "ls", "list_cache()"),
    Job("`verify`", "verify", "verify()"),
    *create_transfer_jobs("push", "cache"),
    Job("`ls URL`", "ls remote", "list_cache('remote')"),
    *create_transfer_jobs("pull", "copy"),
    Job("`rm`", "rm --corpus rated,multi --yes", "plan_removal(corpus='rated,multi').carry_out()"),
]
SAMPLE_JOBS = [
    Job("`load_scorer`, with gradients*", None, "backpropagate(load_scorer('model', 'tiny').forward, 'sample/all')"),
    Job(
        "`finetune`*",
        "finetune sample/labels.csv --backbone tiny --epochs 1 --out finetuned",
        "finetune('sample/labels.csv', 'tiny', epochs=1, out='finetuned')",
    ),
    Job("`run --dry-run`*", "run study.toml --data . --out run --dry-run", None),
    Job(
        "`run`, `transformer` and `vivit`*",
        "run study.toml --data . --out run",
        "run('study.toml', data='.', out='run')",
    ),
]
FIXED_INPUT_JOBS = [
    Job(
        "`export`, which reads no clips",
        "export model --backbone tiny --out model.onnx",
        "export('model', 'model.onnx', 'tiny')",
        has_fixed_input=True,
    ),
    Job("`demo`, on its own 208 clips", "demo --backbone tiny", None, has_fixed_input=True),
]
ALL_JOBS = AUDIO_JOBS + STUDY_JOBS + CACHE_JOBS + SAMPLE_JOBS + FIXED_INPUT_JOBS
