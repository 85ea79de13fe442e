"""Each published layout, in miniature. Names and scores are synthetic."""

import json

import pytest

from calmos_cache import CalmosError
from calmos_cache.corpora.reader import TableOptions, read_corpus
from tests.corpora.test_reading import touch_files, write_workbook

AXES = "Production_Quality,Production_Complexity,Content_Enjoyment,Content_Usefulness"

# Tables by path, and then each clip as (id, mos, system, split, language).
LAYOUTS = {
    "blizzard 2019": (
        {"ood/DATA/sets/TESTSET": "sysa,sysa-utt1,2,x,{}_a\nsysa,sysa-utt1,3,x,{}_b\n"},
        [("ood/DATA/wav/sysa-utt1.wav", 2.5, "sysa", "test", "zh")],
    ),
    "somos": (
        {
            "training_files/split1/clean/VALIDSET": "systemId,utteranceId,choice,listenerId\n007,a_b_007.wav,4,x\n",
            "training_files/split1/full/VALIDSET": "systemId,utteranceId,choice,listenerId\n007,a_b_007.wav,1,x\n",
        },
        [("audios/a_b_007.wav", 4, "007", "val", "en")],
    ),
    "somos means": (
        {"training_files/split1/clean/test_mos_list.txt": "utteranceId,mean\na_b_000.wav,4.5\n"},
        [("audios/a_b_000.wav", 4.5, "000", "test", "en")],
    ),
    "singmos": (
        {"DATA/sets/eval_mos_list.txt": "voicemos2024-track2-sys0001-utt0002,3.2\n"},
        [("DATA/wav/voicemos2024-track2-sys0001-utt0002.wav", 3.2, "sys0001", "test", None)],
    ),
    "singmos-pro": (
        {
            "info/score.json": json.dumps(
                {"utterance": {"s-1": {"sys_id": "s", "wav": "wav/s-1.wav", "score": {"mos": 3, "scores": [2, 4]}}}}
            ),
            "info/split.json": json.dumps({"p1": {"train": [], "eval": ["s-1"]}}),
        },
        [("wav/s-1.wav", 3, "s", "test", None)],
    ),
    "nisqa": (
        {
            "NISQA_Corpus/NISQA_corpus_file.csv": "db,con,filename_deg,filepath_deg,votes,mos,mos_std\n"
            "NISQA_TRAIN_SIM,,a.wav,NISQA_TRAIN_SIM/deg/a.wav,5,2.2,0.5\n"
            "NISQA_TEST_LIVETALK,3,a.wav,NISQA_TEST_LIVETALK/deg/a.wav,24,4.1,0.7\n"
        },
        [
            ("NISQA_Corpus/NISQA_TRAIN_SIM/deg/a.wav", 2.2, None, "train", "en"),
            ("NISQA_Corpus/NISQA_TEST_LIVETALK/deg/a.wav", 4.1, "NISQA_TEST_LIVETALK/3", "test", None),
        ],
    ),
    "pstn": (
        {"pstn_train.csv": "filename,MOS,std,95%CI,votes\n1_a.wav,3,1,0.5,8\n"},
        [("1_a.wav", 3, None, None, "en")],
    ),
    "tcd-voip": (
        {"tcd-voip_answer.csv": "\ufeffFilename,ConditionID,MOS\r\nC_05_CLIP_FA.wav,3,2\r\nC_03_ECHO_FA.wav,3,4\r\n"},
        [
            ("wav/clip/C_05_CLIP_FA.wav", 2, "CLIP/3", None, "en"),
            ("wav/echo/C_03_ECHO_FA.wav", 4, "ECHO/3", None, "en"),
        ],
    ),
    "brspeechmos": (
        {f"{split}.csv": f"filepath,mos,condition,db\n./data/{split}.wav,3,c,vits\n" for split in ("train", "val")},
        [(f"data/{split}.wav", 3, "vits", split, "pt") for split in ("train", "val")],
    ),
    "blizzard": (
        {"blizzard2010_mos_EH1.csv": "A_1.wav,2\n", "blizzard2011_mos.csv": "A_1.wav,3\n"},
        [
            ("blizzard2010_wavs_EH1/A_1.wav", 2, "2010_EH1/A", None, "en"),
            ("blizzard2011_wavs/A_1.wav", 3, "2011/A", None, "en"),
        ],
    ),
    "voicemos 2023": (
        {
            "track1_answer.txt": "VoiceMOS2023Track1-Z-NEB_test_0001,4\n",
            "track2_answer.txt": "VoiceMOS2023Track2-T01-SF1-IDF1-30001,3\n",
            "track3_answer.txt": "VoiceMOS2023Track3-M_snr-2_pink_TMHINT_b1_01_01,2\n"
            "VoiceMOS2023Track3-TMHINT_b1_01_01,5\n",
        },
        [
            ("track1/VoiceMOS2023Track1-Z-NEB_test_0001.wav", 4, "Z-NEB", "test", "fr"),
            ("track2/VoiceMOS2023Track2-T01-SF1-IDF1-30001.wav", 3, "T01", "test", "en"),
            ("track3/VoiceMOS2023Track3-M_snr-2_pink_TMHINT_b1_01_01.wav", 2, "M_snr-2_pink", "test", "zh"),
        ],
    ),
    "voicemos 2024 track 3": (
        {"track3_answer.csv": "systems,SIG,BAK,OVR\r\np1_sys2_003,1,2,3\r\n"},
        [("DATA/wav/voicemos2024-track3-p1_sys2_003.wav", 3, "sys2", "test", "en")],
    ),
    "audiomos 2025 track 2": (
        {
            "audiomos2025-track2-train_list.csv": f"sample_id,data_path,{AXES}\n1,/your_path/x/a.wav,9,1,1,1\n",
            "audiomos2025_track2_human_annotations.jsonl": json.dumps(
                {"data_path": "audiomos2025-track2-sys1-utt2", **{axis: [7, 10] for axis in AXES.split(",")}}
            ),
        },
        [("x/a.wav", 9, None, "train", None), ("wav/audiomos2025-track2-sys1-utt2.wav", 8.5, "sys1", "test", None)],
    ),
    "audiomos 2025 track 3": (
        {
            "post_eval_distro/train/utt_16k.csv": "uttID,lisID,rating\naudiomos-track3-16k_m_a.wav,1,2\n",
            "post_eval_distro/val/utt_mix_val.csv": "uttID,lisID,rating\naudiomos-track3-16k_m_a.wav,1,4\n",
            "post_eval_distro/test/utt_mix_test.csv": "uttID,lisID,rating\naudiomos-track3-48k_m_b.wav,1,5\n",
        },
        [
            ("post_eval_distro/wav/audiomos-track3-16k_m_a.wav", 2, "16k_m", "train", "en"),
            ("post_eval_distro/wav/audiomos-track3-48k_m_b.wav", 5, "48k_m", "test", "en"),
        ],
    ),
    "urgent 2024": (
        {
            "metadata.csv": 'wav_path,system_id,sample_id,sampling_rate,score,raw_ratings\nwavs/a.wav,a,x_9_f_1,8000,3,"[3]"'
        },
        [("wavs/a.wav", 3, "9", "test", "en")],
    ),
    "ttsds2": (
        {
            "subjective_results.csv": "audio,dataset,system,rating_type,value,annotator\n"
            "x/a.wav,kids,bark,mos,2,p\nx/a.wav,kids,bark,cmos,-3,p\n"
        },
        [("x/a.wav", 2, "kids/bark", None, "en")],
    ),
    "chime-7": (
        {
            "listening_test/MOS_results_listening_test.csv": "condition,sample,MOS\nC1,a.wav,2\nC2,a.wav,3\nREF,a.wav,5\n"
        },
        [(f"listening_test/data/C{i}/a.wav", i + 1, f"C{i}", "test", "en") for i in (1, 2)],
    ),
    "sheet": (
        {
            "x_train.csv": "wav_path,system_id,sample_id,score,listener_id\r\n/else/wav/a.wav,s,a,1,p\r\n/else/wav/a.wav,s,a,2,q",
            "x_dev.csv": "avg_score,wav_path,system_id,sample_id\r\n4.5,/else/wav/b.wav,t,b\r\n",
        },
        [("wav/a.wav", 1.5, "s", "train", None), ("wav/b.wav", 4.5, "t", "val", None)],
    ),
}


def write_layout(directory, layout):
    tables, expected = LAYOUTS[layout]
    touch_files(directory, *tables, *(clip[0] for clip in expected))
    for name, text in tables.items():
        (directory / name).write_bytes(text.encode())
    return expected


def get_clip_rows(clips):
    return [tuple(clip.get(name) for name in ("id", "mos", "system", "split", "language")) for clip in clips.to_dicts()]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout(tmp_path, layout):
    expected = write_layout(tmp_path, layout)
    clips = read_corpus(tmp_path).clips
    assert get_clip_rows(clips) == expected
    assert not clips["file"].has_nulls()


def test_layout_metadata(tmp_path):
    for layout in ("voicemos 2023", "nisqa", "audiomos 2025 track 2", "voicemos 2024 track 3"):
        write_layout(tmp_path / layout, layout)
    kinds = read_corpus(tmp_path / "voicemos 2023").clips.select("corpus", "kind").rows()
    assert kinds == [("track1a", "speech"), ("track2", "singing"), ("track3", "speech")]
    assert read_corpus(tmp_path / "nisqa").clips.select("variance", "ratings").row(0) == (0.25, 5)
    assert read_corpus(tmp_path / "audiomos 2025 track 2").scale == (1, 10)
    assert read_corpus(tmp_path / "voicemos 2024 track 3", TableOptions(columns={"mos": "BAK"})).clips["mos"][0] == 2


def test_tcd_voip_workbook(tmp_path):
    scores = [["Filename", "ConditionID", "sample MOS", "listener  # ->", 1], ["C_05_CLIP_FA.wav", 3, 2.5, None, 4]]
    write_workbook(tmp_path / "TCD VOIP - Test Set.xlsx", Conditions=[["Filename", "ConditionID"]], Scores=scores)
    assert get_clip_rows(read_corpus(tmp_path).clips) == [("C_05_CLIP_FA.wav", 2.5, "CLIP/3", None, "en")]


def test_tmhint_qi_split_is_independent_of_row_order(tmp_path):
    names = [f"{'test' if clip < 5 else 'train'}/c{clip}" for clip in range(45)]
    touch_files(tmp_path, "__MACOSX/TMHINTQI/train/c1.wav", *(f"TMHINTQI/{name}.wav" for name in names))
    rows = [f"1,FCN,u,-2,pink,{score},9,{name.split('/')[1]}\n" for name in names for score in (2, 3, "")]
    splits = []
    for order in (rows, rows[::-1]):
        header = "idx,method,uttr,snr,noise,quality_score,intelligibility_score,file_name\n"
        (tmp_path / "TMHINTQI" / "raw_data.csv").write_text(header + "".join(order))
        clips = read_corpus(tmp_path).clips
        assert set(clips.select("mos", "system", "ratings").rows()) == {(2.5, "FCN/-2/pink", 2)}
        splits.append(dict(clips.select("id", "split").rows()))
    assert splits[0] == splits[1]
    assert [list(splits[0].values()).count(split) for split in ("train", "val", "test")] == [36, 4, 5]


def test_chime_7_rejects_mixed_scales(tmp_path):
    (tmp_path / "MOS_results_listening_test.csv").write_text("condition,sample,MOS\nC1,a.wav,2\nC1,a.wav,4\n")
    with pytest.raises(CalmosError, match=r"line 3.*twice"):
        read_corpus(tmp_path)
