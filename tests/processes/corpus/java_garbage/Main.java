import java.util.*;

/** A population of trees is replaced again and again, which keeps the garbage collector busy. */
public class Main {
    record Node(Node left, Node right, int value) {}

    static Node grow(Random random, int depth) {
        if (depth == 0) return null;
        return new Node(grow(random, depth - 1), grow(random, depth - 1), random.nextInt(1000));
    }

    static long weigh(Node node) {
        return node == null ? 1 : 3 * weigh(node.left) + weigh(node.right) + node.value;
    }

    public static void main(String[] args) {
        Random random = new Random(5);
        Node[] population = new Node[200];
        for (int generation = 0; generation < 40; generation++) {
            long total = 0;
            for (int i = 0; i < 260; i++) {
                int place = random.nextInt(population.length);
                try {
                    total += population[place].value;
                } catch (NullPointerException empty) {
                    total--;
                }
                population[place] = i % 50 == 0 ? null : grow(random, 12);
                total += weigh(population[place]);
            }
            if (generation % 10 == 9) System.gc();
            System.out.println("generation " + generation + " weight " + total);
        }
    }
}
