"""From a CTC model's frames to text: beam search, language models and Viterbi."""
